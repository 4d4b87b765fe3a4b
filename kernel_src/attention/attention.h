// The two steps of attention when each sequence has one new token, in fp16 or bf16.
#pragma once

#include "common/gpu.h"
#include "common/types.h"

namespace qk {

// A head's size is a multiple of kHeadDimStep, so that each half of it is whole vectors.
constexpr int kMaxHeadDim = 128;
constexpr int kHeadDimStep = 16;

// [batch, heads, head_dim], or a cache's [batch, heads, capacity, head_dim]. Each head's values are
// dense and start on a 16-byte boundary.
struct Heads {
  void* data;
  int64_t batch_stride, head_stride, slot_stride;

  template <class T>
  QK_HOST_DEVICE T* at(int batch, int head, int slot = 0) const {
    return static_cast<T*>(data) + batch * batch_stride + head * head_stride + slot * slot_stride;
  }
};

struct AttentionShape {
  DType dtype;
  int batch, q_heads, kv_heads, head_dim, capacity;
};

// Normalises and rotates q into `out` and k into the cache, and copies v there. A sequence whose
// slot is outside the cache writes nothing to it, and gets NaN for q.
struct QkNormRopeArgs {
  AttentionShape shape;
  float eps;
  Heads out, q, k, v, k_cache, v_cache;
  Heads cos, sin;  // one head
  const void* q_weight;
  const void* k_weight;
  const int64_t* slots;
};

void qk_norm_rope_cuda(const QkNormRopeArgs& args, const Stream& stream);

// Sequence b attends to the slots from starts[b] up to ends[b]. It gets NaN if there are none, or
// if they are not all inside the cache.
struct DecodeAttentionArgs {
  AttentionShape shape;
  float scale;
  Heads out, q, k_cache, v_cache;
  const int64_t* starts;  // optional
  const int64_t* ends;
  float* scratch;
};

int64_t decode_attention_scratch_floats(const AttentionShape& shape);

void decode_attention_cuda(const DecodeAttentionArgs& args, const Stream& stream);

}  // namespace qk
