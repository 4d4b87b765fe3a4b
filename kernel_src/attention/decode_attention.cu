// Grouped-query attention for one new token, split along the context.
//
// A block takes one span of one key-value head, for all the query heads that share it, so the
// cache is read once and that read bounds the speed. Each warp loads 16 tokens straight into mma
// operands. A second kernel merges the spans in order. Spans are counted from the sequence's own
// start and have a fixed length: a result's bits depend on neither the batch nor the padding.
#include <cfloat>

#include "attention/attention.h"
#include "common/launch.cuh"
#include "common/ptx/grid.cuh"
#include "common/ptx/math.cuh"
#include "common/ptx/mma.cuh"
#include "common/vector.cuh"
#include "common/warp.cuh"

namespace qk {
namespace {

constexpr int kWarps = 8;
constexpr int kWarpTokens = 16;
constexpr int kSpan = kWarps * kWarpTokens;
constexpr int kBlockHeads = 8;  // query heads: mma's narrow side
constexpr float kLog2E = 1.44269504089f;

// What a span contributes to one query head. Scores are in units of log2.
struct Partial {
  float values[kMaxHeadDim];  // weighted by exp2(score - top)
  float top;
  float weight;
  float padding[2];
};

QK_HOST_DEVICE int count_spans(int tokens) { return ceil_div(tokens, kSpan); }

QK_DEVICE Partial* partials_of(const DecodeAttentionArgs& args, int batch, int head) {
  const int64_t index = int64_t(batch) * args.shape.q_heads + head;
  return reinterpret_cast<Partial*>(args.scratch) + index * count_spans(args.shape.capacity);
}

struct Context {
  int start, length;  // no length if it is not inside the cache

  QK_DEVICE Context(const DecodeAttentionArgs& args, int batch) {
    const int64_t first = args.starts ? __ldcv(args.starts + batch) : 0,
                  end = __ldcv(args.ends + batch);
    start = int(first);
    length = 0 <= first && first < end && end <= args.shape.capacity ? int(end - first) : 0;
  }
};

template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize, 2)
    attend_to_span(const __grid_constant__ DecodeAttentionArgs args) {
  constexpr int kLength = kVectorLength<T>;
  __shared__ float tops[kBlockHeads][kWarps], weights[kBlockHeads][kWarps];
  __shared__ __align__(16) float values[kWarps][kBlockHeads][kMaxHeadDim + 4];
  const AttentionShape& shape = args.shape;
  ptx::allow_next_kernel();
  const int group = shape.q_heads / shape.kv_heads, blocks_per_group = ceil_div(group, kBlockHeads);
  const int batch = blockIdx.x % shape.batch, span = blockIdx.x / shape.batch;
  const int kv_head = blockIdx.y / blocks_per_group,
            skipped = blockIdx.y % blocks_per_group * kBlockHeads;
  const int first_head = kv_head * group + skipped, heads = min(kBlockHeads, group - skipped);
  const int warp = threadIdx.x / kWarpSize, g = threadIdx.x % kWarpSize / 4, c = threadIdx.x % 4;
  {  // The bounds may be stale before the wait, but they are inside the cache, and only a hint.
    const Context guess(args, batch);
    const int token = span * kSpan + threadIdx.x / 2, dim = threadIdx.x % 2 * shape.head_dim / 2;
    if (token < guess.length) {
      ptx::prefetch_to_l2(args.k_cache.at<T>(batch, kv_head, guess.start + token) + dim);
      ptx::prefetch_to_l2(args.v_cache.at<T>(batch, kv_head, guess.start + token) + dim);
    }
  }
  ptx::wait_for_previous_kernel();

  const Context context(args, batch);
  if (span * kSpan >= context.length) return;
  const int first = span * kSpan + warp * kWarpTokens, tokens = context.length - first;
  const auto load = [&](const T* head, bool exists, int dim) {
    return exists && dim < shape.head_dim ? Vector<T>::load(head + dim) : Vector<T>{};
  };
  const auto load_cached = [&](const Heads& cache, int token, int dim) {
    return load(cache.at<T>(batch, kv_head, context.start + first + token), token < tokens, dim);
  };
  // A lane takes consecutive dimensions where mma expects scattered ones. For q and k the two
  // permutations cancel; for v the stores undo it.
  Vector<T> q[4], k[2][4], v[4][2];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int dim = (i * 4 + c) * kLength;
    q[i] = load(args.q.at<T>(batch, first_head + g), g < heads, dim);
    for (int octet = 0; octet < 2; ++octet)
      k[octet][i] = load_cached(args.k_cache, octet * 8 + g, dim);
  }
  const auto own_token = [&](int i) { return i / 2 * 8 + 2 * c + i % 2; };
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    for (int half = 0; half < 2; ++half)
      v[i][half] = load_cached(args.v_cache, own_token(i), (half * 8 + g) * kLength);
  }

  // Scores of head g against this lane's four tokens.
  float scores[4], top = -INFINITY;
#pragma unroll
  for (int octet = 0; octet < 2; ++octet) {
    float dots[4] = {};
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      const int i = step / 2, w = step % 2 * 2;
      ptx::mma<T>(dots, q[i].word[w], 0, q[i].word[w + 1], 0, k[octet][i].word[w],
                  k[octet][i].word[w + 1]);
    }
#pragma unroll
    for (int i = octet * 2; i < octet * 2 + 2; ++i) {
      scores[i] = own_token(i) < tokens ? dots[i % 2] * (args.scale * kLog2E) : -INFINITY;
      top = fmaxf(top, scores[i]);
    }
  }
  top = warp_max(top, 4);
  if (c == 0) tops[g][warp] = top;
  __syncthreads();
  for (int w = 0; w < kWarps; ++w) top = fmaxf(top, tops[g][w]);

  // Each weight enters mma as a rounded part and a remainder, so it keeps fp32's accuracy nearly.
  uint32_t rounded[2], remainder[2];
  float weight = 0;
#pragma unroll
  for (int octet = 0; octet < 2; ++octet) {
    const float low = ptx::exp2(scores[2 * octet] - top),
                high = ptx::exp2(scores[2 * octet + 1] - top);
    rounded[octet] = pack_pair<T>(low, high);
    const float2 kept = unpack_pair<T>(rounded[octet]);
    remainder[octet] = pack_pair<T>(low - kept.x, high - kept.y);
    weight += low + high;
  }
  weight = warp_sum(weight, 4);
  if (c == 0) weights[g][warp] = weight;

  // Dimensions by heads: each word of v holds the two dimensions of mma's rows g and g + 8.
#pragma unroll
  for (int step = 0; step < 8; ++step) {
    const int half = step / 4, w = step % 4;
    const auto pair = [&](int octet, int selector) {
      return __byte_perm(v[2 * octet][half].word[w], v[2 * octet + 1][half].word[w], selector);
    };
    const uint32_t a0 = pair(0, 0x5410), a1 = pair(0, 0x7632), a2 = pair(1, 0x5410),
                   a3 = pair(1, 0x7632);
    float sums[4] = {};
    ptx::mma<T>(sums, a0, a1, a2, a3, remainder[0], remainder[1]);
    ptx::mma<T>(sums, a0, a1, a2, a3, rounded[0], rounded[1]);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float* target = &values[warp][2 * c + i][(half * 8 + g) * kLength + 2 * w];
      if (2 * c + i < heads) *reinterpret_cast<float2*>(target) = {sums[i], sums[2 + i]};
    }
  }
  __syncthreads();

  // Warp h adds up head h.
  static_assert(kWarps == kBlockHeads && kMaxHeadDim == 4 * kWarpSize);
  if (warp >= heads) return;
  const int lane = threadIdx.x % kWarpSize;
  float4 sum{};
  top = -INFINITY, weight = 0;
  for (int w = 0; w < kWarps; ++w) {
    const float4 part = reinterpret_cast<const float4*>(values[w][warp])[lane];
    sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    top = fmaxf(top, tops[warp][w]);
    weight += weights[warp][w];
  }
  Partial& partial = partials_of(args, batch, first_head + warp)[span];
  reinterpret_cast<float4*>(partial.values)[lane] = sum;
  if (lane == 0) partial.top = top, partial.weight = weight;
}

// A running softmax over partials, for four dimensions.
struct Merged {
  float4 values{};
  float top = -FLT_MAX, weight = 0;

  QK_DEVICE void add(const float4& other, float other_top, float other_weight) {
    const float new_top = fmaxf(top, other_top);
    const float old = ptx::exp2(top - new_top), added = ptx::exp2(other_top - new_top);
    values = {fmaf(values.x, old, other.x * added), fmaf(values.y, old, other.y * added),
              fmaf(values.z, old, other.z * added), fmaf(values.w, old, other.w * added)};
    weight = fmaf(weight, old, other_weight * added);
    top = new_top;
  }
};

// A block for each query head. Its warps take turns over the spans.
template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    merge_spans(const __grid_constant__ DecodeAttentionArgs args) {
  __shared__ __align__(16) Partial of_warps[kWarps];
  ptx::allow_next_kernel();
  const int batch = blockIdx.x, head = blockIdx.y;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const Partial* partials = partials_of(args, batch, head);
  const auto add = [&](Merged& merged, const Partial& partial) {
    merged.add(reinterpret_cast<const float4*>(partial.values)[lane], partial.top, partial.weight);
  };
  ptx::wait_for_previous_kernel();

  const int spans = count_spans(Context(args, batch).length);
  Merged own;
#pragma unroll 4
  for (int span = warp; span < spans; span += kWarps) add(own, partials[span]);
  reinterpret_cast<float4*>(of_warps[warp].values)[lane] = own.values;
  if (lane == 0) of_warps[warp].top = own.top, of_warps[warp].weight = own.weight;
  __syncthreads();
  if (warp > 0 || lane * 4 >= args.shape.head_dim) return;
  for (int w = 1; w < kWarps; ++w) add(own, of_warps[w]);
  const float scale = 1 / own.weight;
  reinterpret_cast<uint2*>(args.out.at<T>(batch, head))[lane] = {
      pack_pair<T>(own.values.x * scale, own.values.y * scale),
      pack_pair<T>(own.values.z * scale, own.values.w * scale)};
}

}  // namespace

int64_t decode_attention_scratch_floats(const AttentionShape& shape) {
  return int64_t(shape.batch) * shape.q_heads * count_spans(shape.capacity) * sizeof(Partial) /
         sizeof(float);
}

void decode_attention_cuda(const DecodeAttentionArgs& args, const Stream& stream) {
  const AttentionShape& shape = args.shape;
  const int head_blocks = shape.kv_heads * ceil_div(shape.q_heads / shape.kv_heads, kBlockHeads);
  dispatch_half(shape.dtype, [&](auto type) {
    using T = decltype(type);
    launch<attend_to_span<T>>(
        {dim3(shape.batch * count_spans(shape.capacity), head_blocks), kWarps * kWarpSize}, stream,
        args);
    launch<merge_spans<T>>({dim3(shape.batch, shape.q_heads), kWarps * kWarpSize}, stream, args);
  });
}

}  // namespace qk
