// Reductions and scans across the lanes of a warp. Every lane must call, and gets the result.
#pragma once

#include "common/types.h"

namespace qk {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFFu;

QK_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }
QK_DEVICE int warp_index() { return threadIdx.x / kWarpSize; }

// For a value that all lanes have. Tells the compiler so, and stops it from working the value out
// again inside a loop.
template <class T>
QK_DEVICE T warp_uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

// A lane's own value. The compiler must then hold it in a register, and cannot work it out again.
QK_DEVICE uint32_t held(uint32_t value) { return __shfl_sync(kAllLanes, value, lane_index()); }

// The sum over each run of `lanes` neighbours, a power of two, in a fixed order.
template <class T>
QK_DEVICE T warp_sum(T value, int lanes = kWarpSize) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    if (distance < lanes) value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

QK_DEVICE float warp_max(float value, int lanes = kWarpSize) {
#pragma unroll
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

QK_DEVICE uint64_t warp_max(uint64_t value) {
  const uint32_t high = __reduce_max_sync(kAllLanes, uint32_t(value >> 32));
  const uint32_t low = __reduce_max_sync(kAllLanes, value >> 32 == high ? uint32_t(value) : 0u);
  return uint64_t(high) << 32 | low;
}

// The most of this lane and those before it in its run of `lanes`.
QK_DEVICE float warp_prefix_max(float value, int lanes = kWarpSize) {
#pragma unroll
  for (int distance = 1; distance < lanes; distance *= 2) {
    value = fmaxf(value, __shfl_up_sync(kAllLanes, value, distance, lanes));
  }
  return value;
}

// The sum over this lane and those before it.
template <class T>
QK_DEVICE T warp_prefix_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T before = __shfl_up_sync(kAllLanes, value, distance);
    if (threadIdx.x % kWarpSize >= distance) value += before;
  }
  return value;
}

}  // namespace qk
