// The threads that work on a row together, and what they tell each other.
#pragma once

#include "common/gpu.h"
#include "common/ptx/grid.cuh"
#include "common/warp.cuh"
#include "sampling/race.h"

namespace qk::sampling {

// Twice as many would leave each too few registers, and double the cost of every common step.
constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarpSize;

QK_DEVICE int lane() { return threadIdx.x % kWarpSize; }
QK_DEVICE int warp() { return threadIdx.x / kWarpSize; }

// Each combines the values of a warp's lanes. A value made by {} counts for nothing.
QK_DEVICE uint64_t across_warp(uint64_t mass) { return warp_sum(mass); }

QK_DEVICE Extremes across_warp(const Extremes& own) {
  return {__reduce_max_sync(kAllLanes, own.best), __reduce_min_sync(kAllLanes, own.worst)};
}

QK_DEVICE Standing across_warp(const Standing& own) {
  const uint64_t both = uint64_t(ordinal_of(own.lead)) << 32 | ordinal_of(own.remainder);
  const uint64_t best = warp_max(both);
  return {from_ordinal(uint32_t(best >> 32)), from_ordinal(uint32_t(best)),
          __reduce_min_sync(kAllLanes, both == best ? own.noise : UINT32_MAX)};
}

// Another block may write here as soon as it starts a reduction, so each one has its own boxes.
template <class Value>
struct Mailboxes {
  Value of_warps[kWarps];
  Value of_blocks[kMaxCluster];
};

// The whole cluster, or one block on its own.
struct Team {
  int rank, size;

  static QK_DEVICE Team cluster() { return {ptx::cluster_rank(), ptx::cluster_size()}; }
  static QK_DEVICE Team block() { return {0, 1}; }

  QK_DEVICE bool leads() const { return rank == 0 && threadIdx.x == 0; }
  QK_DEVICE void sync() const { size > 1 ? ptx::cluster_sync() : __syncthreads(); }

  template <class T>
  QK_DEVICE T* in_block(T* shared, int other) const {
    return size > 1 ? ptx::in_block(shared, other) : shared;
  }

  // The first half of a reduction over all threads; `combined` gives the result after a sync.
  template <class Value>
  QK_DEVICE void contribute(Mailboxes<Value>& boxes, Value value) const {
    value = across_warp(value);
    if (lane() == 0) boxes.of_warps[warp()] = value;
    __syncthreads();
    if (warp() > 0) return;
    value = across_warp(lane() < kWarps ? boxes.of_warps[lane()] : Value{});
    if (lane() < size) *in_block(&boxes.of_blocks[rank], lane()) = value;
  }

  template <class Value>
  QK_DEVICE Value combined(const Mailboxes<Value>& boxes) const {
    return across_warp(lane() < size ? boxes.of_blocks[lane()] : Value{});
  }
};

}  // namespace qk::sampling
