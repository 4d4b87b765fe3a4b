// The small operations before and after a model's layers. Each does the same for every row, which
// a team shares: a block of the GPU, or one thread of the CPU.
#pragma once

#include <cmath>

#include "common/gpu.h"
#include "common/indices.h"

namespace qk::step {

struct Team {
  int rank, size;

  // A barrier, which tells every member whether any passed true.
  QK_HOST_DEVICE bool any(bool value) const {
#ifdef __CUDA_ARCH__
    return __syncthreads_or(value);
#else
    return value;
#endif
  }
};

// Looks up each token's embedding, its angles for RoPE, and its place in the cache.
struct Embed {
  Indices tokens, positions;
  Indices ends;  // a token is the last of this many in its sequence. With 0 it gets no place.
  Indices sequences, page_table;
  int64_t batch, capacity;
  int page_size;
  const char* embeddings;
  int64_t vocabulary, embedding_stride, row_bytes;
  bool has_whole_vectors;
  const float* frequencies;
  int pairs;
  float scale;
  char* hidden;
  float *cos, *sin;
  int64_t *pages, *slots;

  struct alignas(kVectorBytes) Bytes {
    char bytes[kVectorBytes];
  };

  template <class Word>
  QK_HOST_DEVICE void copy_embedding(int64_t row, Team team) const {
    const int64_t token = tokens[row];
    const bool exists = token >= 0 && token < vocabulary;
    const Word* source = reinterpret_cast<const Word*>(embeddings + token * embedding_stride);
    Word* target = reinterpret_cast<Word*>(hidden + row * row_bytes);
    for (int64_t i = team.rank; i < row_bytes / int64_t(sizeof(Word)); i += team.size) {
      target[i] = exists ? source[i] : Word{};
    }
  }

  QK_HOST_DEVICE void operator()(int64_t row, Team team) const {
    if (team.rank == team.size - 1) {
      const int64_t index = ends[row] - 1, sequence = sequences ? sequences[row] : row;
      const bool has_place = index >= 0 && index < capacity && sequence >= 0 && sequence < batch;
      pages[row] = has_place ? page_table.at(sequence, int(index) / page_size) : 0;
      slots[row] = has_place ? int(index) % page_size : -1;
    }
    has_whole_vectors ? copy_embedding<Bytes>(row, team) : copy_embedding<char>(row, team);
    for (int pair = team.rank; pair < pairs; pair += team.size) {
      const float angle = float(positions[row]) * frequencies[pair];
      const int64_t first = row * 2 * pairs + pair;
      cos[first] = cos[first + pairs] = cosf(angle) * scale;
      sin[first] = sin[first + pairs] = sinf(angle) * scale;
    }
  }
};

// For each text, the distinct tokens in it, with how often each was generated.
struct Vocabularies {
  struct Entry {
    int32_t token, count;
  };

  Entry* entries;
  int32_t* sizes;
  int64_t count, capacity;
  Indices texts;  // of each row

  QK_HOST_DEVICE bool has(int64_t text) const { return text >= 0 && text < count; }
  QK_HOST_DEVICE int size_of(int64_t text) const {
    return sizes[text] < capacity ? sizes[text] : int(capacity);
  }
};

struct CountTokens {
  Vocabularies seen;
  Indices tokens;

  QK_HOST_DEVICE void operator()(int64_t row, Team team) const {
    const int64_t text = seen.texts[row], token = tokens[row];
    if (!seen.has(text) || token < 0) return;
    Vocabularies::Entry* entries = seen.entries + text * seen.capacity;
    const int size = seen.size_of(text);
    int found = -1;
    for (int i = team.rank; i < size; i += team.size) found = entries[i].token == token ? i : found;
    if (found >= 0) ++entries[found].count;
    if (team.any(found >= 0) || team.rank > 0 || size < 0 || size == seen.capacity) return;
    entries[size] = {int32_t(token), 1};
    seen.sizes[text] = size + 1;
  }
};

struct Logits {
  float* data;
  int64_t vocabulary;

  // Null if there is no such token.
  QK_HOST_DEVICE float* of(int64_t row, int64_t token) const {
    return token >= 0 && token < vocabulary ? data + row * vocabulary + token : nullptr;
  }
};

// The repetition penalty is on every token of the text, and the others on those generated.
struct Penalize {
  Logits logits;
  Vocabularies seen;
  float repetition, presence, frequency;

  QK_HOST_DEVICE void operator()(int64_t row, Team team) const {
    const int64_t text = seen.texts[row];
    const int size = seen.has(text) ? seen.size_of(text) : 0;
    for (int i = team.rank; i < size; i += team.size) {
      const Vocabularies::Entry entry = seen.entries[text * seen.capacity + i];
      float* logit = logits.of(row, entry.token);
      if (!logit) continue;
      const float lowered = *logit < 0 ? *logit * repetition : *logit / repetition;
      *logit = entry.count > 0 ? lowered - frequency * float(entry.count) - presence : lowered;
    }
  }
};

// Rules out some tokens for the first steps.
struct Ban {
  Logits logits;
  Indices tokens, step;
  int64_t count, steps;

  QK_HOST_DEVICE void operator()(int64_t row, Team team) const {
    if (step[0] >= steps) return;
    for (int64_t i = team.rank; i < count; i += team.size) {
      if (float* logit = logits.of(row, tokens[i])) *logit = -INFINITY;
    }
  }
};

// Makes the tokens just drawn the next step's input. A row whose end is 0 stays out of the cache.
struct Advance {
  Indices drawn;
  int64_t *tokens, *positions, *ends, *steps;

  QK_HOST_DEVICE void operator()(int64_t row, Team team) const {
    if (team.rank > 0) return;
    const int64_t token = drawn[row], position = positions[row], end = ends[row], step = steps[row];
    tokens[row] = token, positions[row] = position + 1, steps[row] = step + 1;
    ends[row] = end > 0 ? end + 1 : 0;
  }
};

template <class Operation>
void run_cuda(const Operation& operation, int64_t rows, const Stream& stream);

}  // namespace qk::step
