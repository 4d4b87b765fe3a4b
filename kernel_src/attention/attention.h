// Causal grouped-query attention over a paged or dense cache, and the step that fills that cache.
#pragma once

#include "attention/cache.h"
#include "common/gpu.h"
#include "common/threads.h"

namespace qk {

// The tensor cores serve 16-bit heads of up to kMaxHeadDim values, in steps of kHeadDimStep. Such
// heads must start on 16-byte boundaries.
constexpr int kMaxHeadDim = 128;
constexpr int kHeadDimStep = 16;

// A page of a table holds a multiple of this many tokens.
constexpr int kOctet = 8;

struct AttentionShape {
  DType dtype;
  int tokens, q_heads, kv_heads, head_dim;

  QK_HOST_DEVICE int group() const { return q_heads / kv_heads; }

  bool suits_tensor_cores() const {
    return is_half(dtype) && head_dim <= kMaxHeadDim && head_dim % kHeadDimStep == 0;
  }
};

// Normalises and rotates q into `out` and k into the cache, and copies v there. A token whose place
// is outside the cache writes nothing to it, and gets NaN for q.
struct AppendArgs {
  AttentionShape shape;
  float eps;
  bool fp32_rope;
  Heads out, q, k, v;
  Heads cos, sin;        // one head
  const void* q_weight;  // both, or neither for no norm
  const void* k_weight;
  Cache cache;
  Indices pages;  // without them, token t goes to page t
  Indices slots;

  struct Place {
    int64_t page, slot;
    bool exists;
  };

  QK_HOST_DEVICE Place place_of(int token) const {
    const int64_t page = pages ? pages[token] : token, slot = slots[token];
    return {page, slot, cache.has_page(page) && slot >= 0 && slot < cache.page_size};
  }

  // One of a token's heads, counted through q, k and v.
  template <class T>
  struct Head {
    const T* source;
    T* target;
    const T* weights;
    bool is_q, is_v;
  };

  QK_HOST_DEVICE int count_heads() const { return shape.q_heads + 2 * shape.kv_heads; }

  template <class T>
  QK_HOST_DEVICE Head<T> head_of(int token, int index, const Place& place) const {
    const bool is_q = index < shape.q_heads, is_v = index >= shape.q_heads + shape.kv_heads;
    const int head = index - (is_q ? 0 : shape.q_heads) - (is_v ? shape.kv_heads : 0);
    const Heads &source = is_q ? q : is_v ? v : k, &stored = is_v ? cache.values : cache.keys;
    return {source.at<T>(token, head),
            is_q ? out.at<T>(token, head) : stored.at<T>(place.page, head, place.slot),
            static_cast<const T*>(is_q ? q_weight : k_weight), is_q, is_v};
  }
};

void append_cpu(const AppendArgs& args, int64_t first_token, int64_t end_token);

void append_cuda(const AppendArgs& args, const Stream& stream);

// The rows of a sequence that is not valid, or that has a page outside the cache, get NaN. So do
// rows that no sequence owns.
struct AttentionArgs {
  AttentionShape shape;
  float scale;
  Heads out, q;
  Cache cache;
  Batch batch;

  // A step of decoding may do without the launches before and after, if `attention_cuda_appends`.
  // `append` then makes the queries, and the kernels that may still be running must write only its
  // q, k and v. All else is read before the wait.
  AppendArgs append;
  int* arrivals;              // kArrivalCounters zeros, which it leaves so
  int64_t next_weight_bytes;  // of the product that follows, in 16 bits
  QK_HOST_DEVICE bool appends() const { return arrivals != nullptr; }
};

constexpr int kArrivalCounters = 1024;  // one for each multiprocessor

void attention_cpu(const AttentionArgs& args, ParallelFor parallel_for);

bool attention_cuda_appends(const AttentionArgs& args, const Gpu& gpu);

int64_t attention_scratch_bytes(const AttentionArgs& args, const Gpu& gpu);

void attention_cuda(const AttentionArgs& args, void* scratch, const Stream& stream);

}  // namespace qk
