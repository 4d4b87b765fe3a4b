// A head of q, k or v belongs to eight lanes. Each holds values from the head's first half and
// their partners in the rotation from the second. Latency bounds the speed of few tokens, memory of
// many.
#include "attention/attention.h"
#include "common/launch.cuh"
#include "common/ptx/grid.cuh"
#include "common/vector.cuh"
#include "common/warp.cuh"

namespace qk {
namespace {

constexpr int kLanesPerHead = kMaxHeadDim / kHeadDimStep;
constexpr int kHeadsPerBlock = 16;

// From each lane's part of the head's sum of squares. NaN marks a token with no place.
QK_DEVICE float scale_of(float sum, const AppendArgs& args, const AppendArgs::Place& place) {
  const float mean = warp_sum(sum, kLanesPerHead) / float(args.shape.head_dim);
  return !place.exists ? NAN : args.q_weight ? rsqrtf(mean + args.eps) : 1.0f;
}

// `side` is the half that `own` is from.
QK_DEVICE float rotate(int side, float own, float partner, float cos, float sin) {
  return fmaf(own, cos, (side == 0 ? -partner : partner) * sin);
}

// For heads that suit the tensor cores: a lane has one vector of each half. R is the type of RoPE.
template <class T, class R>
__global__ void __launch_bounds__(kLanesPerHead* kHeadsPerBlock)
    append_vectors(const __grid_constant__ AppendArgs args) {
  constexpr int kLength = kVectorLength<T>;
  ptx::allow_next_kernel();
  const int token = blockIdx.x, index = blockIdx.y * kHeadsPerBlock + threadIdx.y;
  const int half = args.shape.head_dim / 2, start = threadIdx.x * kLength;
  const bool active = start < half && index < args.count_heads();
  if (const T* weights = args.head_of<T>(token, index, {}).weights; weights && token == 0) {
    ptx::prefetch_to_l2(weights + threadIdx.x * args.shape.head_dim / kLanesPerHead);
  }
  ptx::wait_for_previous_kernel();

  const AppendArgs::Place place = args.place_of(token);
  const auto head = args.head_of<T>(token, index, place);
  Vector<T> x[2] = {}, weight[2] = {};
  Vector<R, kLength> cos[2] = {}, sin[2] = {};
#pragma unroll
  for (int side = 0; side < 2 && active; ++side) {
    const int offset = start + side * half;
    x[side] = Vector<T>::load(head.source + offset);
    weight[side] = head.weights ? Vector<T>::load(head.weights + offset)
                                : Vector<T>::of([](int) { return 1.0f; });
    cos[side] = Vector<R, kLength>::load(args.cos.at<R>(token, 0) + offset);
    sin[side] = Vector<R, kLength>::load(args.sin.at<R>(token, 0) + offset);
  }
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 2 * kLength; ++i) {
    sum = fmaf(x[i / kLength][i % kLength], x[i / kLength][i % kLength], sum);
  }
  const float scale = scale_of(sum, args, place);
  if (!active || !(head.is_q || place.exists)) return;

  const auto normed = [&](int side, int i) { return x[side][i] * scale * weight[side][i]; };
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const Vector<T> rotated = Vector<T>::of([&](int i) {
      return rotate(side, normed(side, i), normed(1 - side, i), cos[side][i], sin[side][i]);
    });
    (head.is_v ? x[side] : rotated).store(head.target + start + side * half);
  }
}

// For any other head: two passes, element by element.
template <class T, class R>
__global__ void __launch_bounds__(kLanesPerHead* kHeadsPerBlock)
    append_elements(const __grid_constant__ AppendArgs args) {
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  const int token = blockIdx.x, index = blockIdx.y * kHeadsPerBlock + threadIdx.y;
  const int size = index < args.count_heads() ? args.shape.head_dim : 0, half = size / 2;
  const AppendArgs::Place place = args.place_of(token);
  const auto head = args.head_of<T>(token, index, place);
  float sum = 0;
  for (int i = threadIdx.x; i < size; i += kLanesPerHead) {
    sum = fmaf(to_float(head.source[i]), to_float(head.source[i]), sum);
  }
  const float scale = scale_of(sum, args, place);
  if (!(head.is_q || place.exists)) return;

  const auto normed = [&](int i) {
    return to_float(head.source[i]) * scale * (head.weights ? to_float(head.weights[i]) : 1.0f);
  };
  for (int i = threadIdx.x; i < size; i += kLanesPerHead) {
    const int side = i >= half;
    const float rotated =
        rotate(side, normed(i), normed(side ? i - half : i + half),
               to_float(args.cos.at<R>(token, 0)[i]), to_float(args.sin.at<R>(token, 0)[i]));
    head.target[i] = head.is_v ? head.source[i] : from_float<T>(rotated);
  }
}

template <class T, class R>
void launch_append(const AppendArgs& args, const Stream& stream) {
  const LaunchShape shape{dim3(args.shape.tokens, ceil_div(args.count_heads(), kHeadsPerBlock)),
                          dim3(kLanesPerHead, kHeadsPerBlock)};
  if constexpr (sizeof(T) == 2) {
    if (args.shape.suits_tensor_cores()) return launch<append_vectors<T, R>>(shape, stream, args);
  }
  launch<append_elements<T, R>>(shape, stream, args);
}

}  // namespace

void append_cuda(const AppendArgs& args, const Stream& stream) {
  dispatch_float(args.shape.dtype, [&](auto type) {
    using T = decltype(type);
    args.fp32_rope ? launch_append<T, float>(args, stream) : launch_append<T, T>(args, stream);
  });
}

}  // namespace qk
