// The threads that work on a row together, and what they tell each other.
#pragma once

#include "common/gpu.h"
#include "common/ptx/grid.cuh"
#include "common/warp.cuh"

namespace qk::sampling {

// Twice as many would leave each too few registers, and double the cost of every common step.
constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarpSize;

QK_DEVICE int lane() { return threadIdx.x % kWarpSize; }
QK_DEVICE int warp() { return threadIdx.x / kWarpSize; }

// Another block may write here as soon as it starts a reduction, so each one has its own boxes.
struct Mailboxes {
  uint64_t of_warps[kWarps];
  uint64_t of_blocks[kMaxCluster];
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
  // across_warp combines a warp's values, and must take zero as no value.
  template <class AcrossWarp>
  QK_DEVICE void contribute(Mailboxes& boxes, uint64_t value, AcrossWarp across_warp) const {
    value = across_warp(value);
    if (lane() == 0) boxes.of_warps[warp()] = value;
    __syncthreads();
    if (warp() > 0) return;
    value = across_warp(lane() < kWarps ? boxes.of_warps[lane()] : 0);
    if (lane() < size) *in_block(&boxes.of_blocks[rank], lane()) = value;
  }

  template <class AcrossWarp>
  QK_DEVICE uint64_t combined(const Mailboxes& boxes, AcrossWarp across_warp) const {
    return across_warp(lane() < size ? boxes.of_blocks[lane()] : 0);
  }
};

struct Maximum {
  QK_DEVICE uint64_t operator()(uint64_t own) const { return warp_max(own); }
};

struct Sum {
  QK_DEVICE uint64_t operator()(uint64_t own) const { return warp_sum(own); }
};

// Of each 32-bit half on its own.
struct TwoMaxima {
  QK_DEVICE uint64_t operator()(uint64_t own) const {
    return uint64_t(__reduce_max_sync(kAllLanes, uint32_t(own >> 32))) << 32 |
           __reduce_max_sync(kAllLanes, uint32_t(own));
  }
};

}  // namespace qk::sampling
