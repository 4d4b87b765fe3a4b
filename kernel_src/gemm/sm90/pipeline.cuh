// What the threads of Hopper's GEMM agree on: their parameters, and the ring of stages.
#pragma once

#include "common/ptx/grid.cuh"
#include "common/ptx/tma.cuh"
#include "common/warp.cuh"
#include "gemm/sm90/plan.h"

namespace qk::sm90 {

struct Params {
  CUtensorMap operands[1 + kMaxWeights];  // `a`, then each of `b`
  CUtensorMap piece, short_piece;         // of `out`
  GemmArgs args;
  Plan plan;
  CUtensorMap residual;
  int expert_rows;  // from one expert to the next, in a grouped product
};

// Shared memory holds the barriers, the stages, then the slots for results. A stage is `full` once
// its copies have landed, and `empty` once every warp of the cluster has read it.
constexpr int kBarrierBytes = 16, kEmptyOffset = 8;
constexpr int kStagesOffset = kSwizzleAlignment;
static_assert(kMaxStages * kBarrierBytes <= kStagesOffset);

constexpr int kWarpgroupWarps = 4, kWarpgroupSize = kWarpgroupWarps * kWarpSize;
constexpr int kProducers = 2;

// The first warpgroup's warps share this work, because each does one thing at a time.
QK_DEVICE void set_up(const Params& params, uint32_t base, int warp) {
  static_assert(1 + kMaxWeights == kWarpgroupWarps);
  ptx::prefetch_tensor_map(params.operands[warp]);
  const int readers = params.plan.cluster * params.plan.warpgroups * kWarpgroupWarps;
#pragma unroll
  for (int first = 0; first < kMaxStages; first += kWarpgroupWarps) {
    const uint32_t full = base + (first + warp) * kBarrierBytes;
    ptx::barrier_init(full, kProducers);
    ptx::barrier_init(full + kEmptyOffset, readers);
  }
  ptx::publish_barrier_init();
}

// A position in the ring of stages. The loops that turn it are bound by the latency of their scalar
// instructions, so it keeps all it needs in registers.
class Ring {
 public:
  // `data` counts from first_data, in steps of stage_size.
  QK_DEVICE Ring(uint32_t base, int stages, uint32_t first_data, int stage_size)
      : first_full_(warp_uniform(base)),
        end_full_(warp_uniform(base + stages * kBarrierBytes)),
        first_data_(warp_uniform(first_data)),
        stage_size_(warp_uniform(stage_size)),
        full(first_full_),
        data(first_data_) {}

  QK_DEVICE void advance() {
    full += kBarrierBytes, data += stage_size_;
    if (full == end_full_) full = first_full_, data = first_data_, parity ^= 1;
  }

 private:
  const uint32_t first_full_, end_full_, first_data_, stage_size_;

 public:
  uint32_t full, data;
  int parity = 0;
};

}  // namespace qk::sm90
