// A row belongs to blockDim.x threads, a few lanes of a warp when it is narrow, and a block has
// blockDim.y rows. Thread t owns the 16-byte vectors t, t + blockDim.x, ... and
// keeps them in registers, so the row is read once and memory bandwidth bounds the speed.
//
// The thread count follows from the width alone, and the kernel for awkward rows adds the same
// elements in the same order. A row's bits therefore depend on neither batch nor alignment.
#include <algorithm>

#include "common/launch.cuh"
#include "common/ptx/grid.cuh"
#include "rmsnorm/order.cuh"
#include "rmsnorm/rmsnorm.h"

namespace qk {
namespace {

using norm::kMaxThreads;

// Few rows are bound by latency: they are spread thinly and prefetched. From this size on, both
// cost more than they gain, as a GPU starts less than one block a nanosecond.
constexpr int64_t kLargeBytes = 4 << 20;
constexpr int kSmallBlock = 128, kLargeBlock = 256;

// Up to this many blocks leave the GPU nearly empty, so the next kernel may start at once. With
// more, its waiting blocks would crowd a few SMs, so it starts only when these have begun to work.
constexpr int kFewBlocks = 16;

struct Params {
  RmsNormArgs args;
  float inverse_width;
  bool prefetch;
};

QK_DEVICE int64_t row_of_thread() {
  return (int64_t(blockIdx.y) * gridDim.x + blockIdx.x) * blockDim.y + threadIdx.y;
}

// rsqrt(mean + eps), from each thread's part of the sum of squares.
QK_DEVICE float row_scale(float sum, const Params& params) {
  sum = warp_sum(sum, blockDim.x);
  if (blockDim.x > kWarpSize) {
    __shared__ float of_block[kMaxThreads / kWarpSize];
    const int warps = blockDim.x / kWarpSize;
    float* warp_sums = of_block + threadIdx.y * warps;
    if (lane_index() == 0) warp_sums[warp_index()] = sum;
    __syncthreads();
    sum = norm::sum_of_warps(warp_sums, warps);
  }
  return norm::scale_of(sum, params.inverse_width, params.args.eps);
}

template <class T, class W, int kVectors, bool kAdd>
__global__ void __launch_bounds__(kMaxThreads)
    rmsnorm_in_registers(const __grid_constant__ Params params) {
  constexpr int kLength = kVectorLength<T>;
  const RmsNormArgs& args = params.args;
  if (gridDim.x <= kFewBlocks) ptx::allow_next_kernel();
  const int64_t row = row_of_thread();
  const int width = row < args.rows ? int(args.width) : 0;
  const auto for_each_vector = [&](auto f) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int start = (v * blockDim.x + threadIdx.x) * kLength;
      if (start < width) f(v, start);
    }
  };
  const T* x_row = args.x.at<T>(row);
  const T* residual_row = kAdd ? args.residual.at<T>(row) : nullptr;
  T* out_row = args.out.at<T>(row);
  const W* weight_row = static_cast<const W*>(args.weight);
  if (params.prefetch) {
    for_each_vector([&](int, int start) {
      ptx::prefetch_to_l2(x_row + start);
      if constexpr (kAdd) ptx::prefetch_to_l2(residual_row + start);
      if (row == 0) ptx::prefetch_to_l2(weight_row + start);
    });
  }
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  Vector<T> x[kVectors], residual[kVectors];
  using Weights = Vector<W, kLength>;
  constexpr bool kEarlyWeight = kVectors <= 2;  // while there are registers for it
  Weights weight[kVectors];
  for_each_vector([&](int v, int start) {
    x[v] = Vector<T>::load(x_row + start);
    if constexpr (kAdd) residual[v] = Vector<T>::load(residual_row + start);
    if constexpr (kEarlyWeight) weight[v] = Weights::load(weight_row + start);
  });
  float sum = 0;
  for_each_vector([&](int v, int start) {
    if constexpr (kAdd) {
      x[v] = Vector<T>::of([&](int i) { return x[v][i] + residual[v][i]; });
      x[v].store(args.summed.at<T>(row) + start);
    }
    sum = norm::add_squares(sum, x[v]);
  });
  const float scale = row_scale(sum, params);
  for_each_vector([&](int v, int start) {
    if constexpr (!kEarlyWeight) weight[v] = Weights::load(weight_row + start);
    norm::scaled(x[v], scale, weight[v]).store(out_row + start);
  });
}

// For rows that are unaligned, ragged or too wide for registers: two passes, element by element.
template <class T, class W>
__global__ void __launch_bounds__(kMaxThreads)
    rmsnorm_any_row(const __grid_constant__ Params params) {
  constexpr int kLength = kVectorLength<T>;
  const RmsNormArgs& args = params.args;
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  const int64_t row = row_of_thread();
  const int64_t width = row < args.rows ? args.width : 0;
  const T* x = args.x.at<T>(row);
  const T* residual = args.residual.data ? args.residual.at<T>(row) : nullptr;
  const auto input = [&](int64_t i) {
    return residual ? from_float<T>(to_float(x[i]) + to_float(residual[i])) : x[i];
  };
  float sum = 0;
  for (int64_t start = threadIdx.x * kLength; start < width; start += blockDim.x * kLength) {
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      const float value = start + i < width ? to_float(input(start + i)) : 0.0f;
      sum = fmaf(value, value, sum);
    }
  }
  const float scale = row_scale(sum, params);
  __syncwarp();  // `out` may be x, and the second pass divides the row differently
  T* out = args.out.at<T>(row);
  T* summed = args.summed.at<T>(row);
  for (int64_t i = threadIdx.x; i < width; i += blockDim.x) {
    const T value = input(i);
    if (residual) summed[i] = value;
    out[i] =
        from_float<T>(to_float(value) * scale * to_float(static_cast<const W*>(args.weight)[i]));
  }
}

template <class T, class W>
void launch_rmsnorm(const RmsNormArgs& args, const Stream& stream) {
  const int64_t vectors = ceil_div(args.width, kVectorLength<T>);
  const int threads = norm::threads_per_row(vectors);
  const bool is_large = args.rows * args.width * int64_t(sizeof(T)) >= kLargeBytes;
  const int rows_per_block = std::max(1, (is_large ? kLargeBlock : kSmallBlock) / threads);
  const int64_t blocks = ceil_div(args.rows, rows_per_block);
  const int64_t layers = ceil_div(blocks, INT32_MAX);
  const LaunchShape shape{dim3(ceil_div(blocks, layers), layers), dim3(threads, rows_per_block)};
  const Params params{args, 1.0f / float(args.width), !is_large};

  bool whole_vectors = args.width % kVectorLength<T> == 0 && is_vector_aligned(args.weight);
  for (const Rows* rows : {&args.x, &args.out, &args.residual, &args.summed}) {
    whole_vectors = whole_vectors && rows->every_row_is_vector_aligned(sizeof(T));
  }
  const auto in_registers = [&](auto count) {
    constexpr int kVectors = decltype(count)::value;
    args.residual.data ? launch<rmsnorm_in_registers<T, W, kVectors, true>>(shape, stream, params)
                       : launch<rmsnorm_in_registers<T, W, kVectors, false>>(shape, stream, params);
  };
  if (whole_vectors && vectors <= threads) {
    in_registers(std::integral_constant<int, 1>{});
  } else if (whole_vectors && vectors <= 2 * threads) {
    in_registers(std::integral_constant<int, 2>{});
  } else if (whole_vectors && vectors <= 4 * threads) {
    in_registers(std::integral_constant<int, 4>{});
  } else {
    launch<rmsnorm_any_row<T, W>>(shape, stream, params);
  }
}

}  // namespace

void rmsnorm_cuda(const RmsNormArgs& args, const Stream& stream) {
  dispatch_float(args.dtype, [&](auto type) {
    using T = decltype(type);
    args.fp32_weight ? launch_rmsnorm<T, float>(args, stream) : launch_rmsnorm<T, T>(args, stream);
  });
}

}  // namespace qk
