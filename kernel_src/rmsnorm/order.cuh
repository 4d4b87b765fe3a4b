// The order of a row's arithmetic, which every kernel that normalises keeps.
//
// Of a row's n threads, thread t adds the squares of vectors t, t + n, ... in order. Each warp sums
// its lanes, and then the warps' sums are summed as a warp's lanes are.
#pragma once

#include <algorithm>

#include "common/vector.cuh"
#include "common/warp.cuh"

namespace qk::norm {

constexpr int kMaxThreads = 1024;

// A vector each while one warp will do. Beyond that two, to keep enough loads in flight.
inline int threads_per_row(int64_t vectors) {
  const int64_t wanted = vectors <= kWarpSize ? vectors : ceil_div(vectors, 2);
  if (wanted > kWarpSize) return int(std::min<int64_t>(round_up(wanted, kWarpSize), kMaxThreads));
  int threads = 1;
  while (threads < wanted) threads *= 2;
  return threads;
}

template <class T>
QK_DEVICE float add_squares(float sum, const Vector<T>& x) {
#pragma unroll
  for (int i = 0; i < kVectorLength<T>; ++i) sum = fmaf(x[i], x[i], sum);
  return sum;
}

QK_DEVICE float sum_of_warps(const float* sums, int warps) {
  return warp_sum(lane_index() < warps ? sums[lane_index()] : 0.0f);
}

QK_DEVICE float scale_of(float sum, float inverse_width, float eps) {
  return rsqrtf(fmaf(sum, inverse_width, eps));
}

template <class T, class Weights>
QK_DEVICE Vector<T> scaled(const Vector<T>& x, float scale, const Weights& weights) {
  return Vector<T>::of([&](int i) { return x[i] * scale * weights[i]; });
}

}  // namespace qk::norm
