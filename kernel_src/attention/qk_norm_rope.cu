// A head of q, k or v belongs to eight lanes. Each holds one vector from the head's first half and
// its partner in the rotation from the second. There is little data: latency bounds the speed.
#include "attention/attention.h"
#include "common/launch.cuh"
#include "common/ptx/grid.cuh"
#include "common/vector.cuh"
#include "common/warp.cuh"

namespace qk {
namespace {

constexpr int kLanesPerHead = kMaxHeadDim / kHeadDimStep;
constexpr int kHeadsPerBlock = 8;

template <class T>
__global__ void __launch_bounds__(kLanesPerHead* kHeadsPerBlock)
    qk_norm_rope(const __grid_constant__ QkNormRopeArgs args) {
  constexpr int kLength = kVectorLength<T>;
  const AttentionShape& shape = args.shape;
  ptx::allow_next_kernel();
  const int batch = blockIdx.x, index = blockIdx.y * kHeadsPerBlock + threadIdx.y;
  const bool is_q = index < shape.q_heads, is_v = index >= shape.q_heads + shape.kv_heads;
  const int head = index - (is_q ? 0 : shape.q_heads) - (is_v ? shape.kv_heads : 0);
  const int half = shape.head_dim / 2, start = threadIdx.x * kLength;
  const bool active = start < half && (!is_v || head < shape.kv_heads);
  const T* source = (is_q ? args.q : is_v ? args.v : args.k).template at<T>(batch, head);
  const T* weights = static_cast<const T*>(is_q ? args.q_weight : args.k_weight);
  ptx::prefetch_to_l2(weights + threadIdx.x * shape.head_dim / kLanesPerHead);
  ptx::wait_for_previous_kernel();

  const int64_t slot = args.slots[batch];
  Vector<T> x[2] = {}, weight[2] = {}, cos[2] = {}, sin[2] = {};
#pragma unroll
  for (int side = 0; side < 2 && active; ++side) {
    const int offset = start + side * half;
    x[side] = Vector<T>::load(source + offset);
    weight[side] = Vector<T>::load(weights + offset);
    cos[side] = Vector<T>::load(args.cos.at<T>(batch, 0) + offset);
    sin[side] = Vector<T>::load(args.sin.at<T>(batch, 0) + offset);
  }
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 2 * kLength; ++i)
    sum = fmaf(x[i / kLength][i % kLength], x[i / kLength][i % kLength], sum);
  const float mean = warp_sum(sum, kLanesPerHead) / float(shape.head_dim);
  const bool inside = slot >= 0 && slot < shape.capacity;
  const float scale = inside ? rsqrtf(mean + args.eps) : NAN;
  if (!active || !(is_q || inside)) return;

  T* target = is_q ? args.out.at<T>(batch, head)
                   : (is_v ? args.v_cache : args.k_cache).template at<T>(batch, head, int(slot));
  const auto normed = [&](int side, int i) { return x[side][i] * scale * weight[side][i]; };
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const Vector<T> rotated = Vector<T>::of([&](int i) {
      const float partner = side == 0 ? -normed(1, i) : normed(0, i);
      return fmaf(normed(side, i), cos[side][i], partner * sin[side][i]);
    });
    (is_v ? x[side] : rotated).store(target + start + side * half);
  }
}

}  // namespace

void qk_norm_rope_cuda(const QkNormRopeArgs& args, const Stream& stream) {
  const int heads = args.shape.q_heads + 2 * args.shape.kv_heads;
  const LaunchShape shape{dim3(args.shape.batch, ceil_div(heads, kHeadsPerBlock)),
                          dim3(kLanesPerHead, kHeadsPerBlock)};
  dispatch_half(args.shape.dtype,
                [&](auto type) { launch<qk_norm_rope<decltype(type)>>(shape, stream, args); });
}

}  // namespace qk
