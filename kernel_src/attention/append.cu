// Stores new tokens. Latency bounds the speed of few, and memory that of many.
#include "attention/append.cuh"
#include "common/launch.cuh"

namespace qk {
namespace {

using namespace attention;

constexpr int kHeadsPerBlock = 16;

// For heads that suit the tensor cores. R is the type of RoPE.
template <class T, class R>
__global__ void __launch_bounds__(kLanesPerHead* kHeadsPerBlock)
    append_vectors(const __grid_constant__ AppendArgs args) {
  ptx::allow_next_kernel();
  const int token = blockIdx.x, index = blockIdx.y * kHeadsPerBlock + threadIdx.y;
  if (const T* weights = args.head_of<T>(token, index, {}).weights; weights && token == 0) {
    ptx::prefetch_to_l2(weights + threadIdx.x * args.shape.head_dim / kLanesPerHead);
  }
  ptx::wait_for_previous_kernel();
  NewHead<T, R> head(args, token, index);
  head.compute();
  head.store();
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
