// Draws one token from each row of logits or probabilities.
#pragma once

#include "common/gpu.h"
#include "common/rows.h"

namespace qk {

// With each token's mass at most 2^36, a row's total then fits 64 bits.
constexpr int64_t kMaxVocabulary = int64_t(1) << 27;

// A parameter: one value for each row, of any real type, or else `constant`.
template <class T>
struct PerRow {
  T constant{};
  const void* data = nullptr;
  int64_t stride = 0;
  DType dtype{};
};

struct SamplingArgs {
  DType dtype;
  bool from_probs;  // then only top_k filters, and there are no log-probabilities
  int vocabulary;
  int64_t rows;
  Rows scores;
  PerRow<double> temperature, top_k, top_p, min_p;
  PerRow<int64_t> seed, offset;
  int64_t* ids;
  float* logprobs;  // optional
};

void sample_cpu(const SamplingArgs& args, int64_t first_row, int64_t end_row);

void sample_cuda(const SamplingArgs& args, const Stream& stream);

}  // namespace qk
