// How the warps that load tiles hand them to the warps that use them.
#pragma once

#include "common/ptx/barrier.cuh"
#include "common/warp.cuh"

namespace qk::attention {

struct Barrier {
  uint64_t state;

  QK_DEVICE uint32_t address() const { return ptx::shared_address(this); }
  QK_DEVICE void init(int arrivals) { ptx::barrier_init(address(), arrivals); }

  // It hands over this thread's own accesses, so each thread that has made any must arrive.
  QK_DEVICE void arrive() { ptx::barrier_arrive(address()); }

  // For a warp whose accesses were the tensor cores' or are fenced. It counts as one arrival.
  QK_DEVICE void arrive_as_warp() {
    __syncwarp();
    if (lane_index() == 0) arrive();
  }

  // Returns once it has completed for the time numbered `round`, from 0; at once for round -1.
  QK_DEVICE void wait(int round) { ptx::barrier_wait(address(), round & 1); }
};

}  // namespace qk::attention
