// What the threads of Hopper's GEMM agree on: the order of the tiles, and the ring of stages.
#pragma once

#include "common/ptx_grid.cuh"
#include "common/ptx_tma.cuh"
#include "common/warp.cuh"
#include "gemm/sm90_plan.h"
#include "gemm/tiles.cuh"

namespace qk::sm90 {

struct Params {
  CUtensorMap a;
  CUtensorMap b[kMaxWeights];
  CUtensorMap out;
  GemmArgs args;
  Plan plan;
};

struct Tile {
  WeightTile weights;
  int first_token;
};

// Where this block lies in its cluster's rectangle of tiles.
struct Place {
  int weights, tokens;

  QK_DEVICE explicit Place(const Plan& plan)
      : weights(ptx::cluster_rank() & (plan.weights.cluster - 1)),
        tokens(ptx::cluster_rank() >> plan.weights.cluster / 2) {}
};

// This block's tiles. A band of tokens meets all the weights before the next band starts.
class Schedule {
 public:
  QK_DEVICE explicit Schedule(const Params& params) : params_(params) {}

  // Returns whether there is another tile.
  QK_DEVICE bool advance() {
    index_ += params_.plan.clusters;
    return index_ < params_.plan.tokens.count * params_.plan.weights.count;
  }

  QK_DEVICE Tile tile() const {
    const Plan& plan = params_.plan;
    const unsigned per_band = plan.band * plan.weights.count;
    const unsigned first = index_ / per_band * plan.band, within = index_ % per_band;
    const unsigned band = min(plan.band, plan.tokens.count - first);
    const Place place(plan);
    const int weight_tile = within / band * plan.weights.cluster + place.weights;
    const int token_tile = (first + within % band) * plan.tokens.cluster + place.tokens;
    return {WeightTile(params_.args, weight_tile, plan.weights.rows),
            token_tile * plan.tokens.rows};
  }

 private:
  const Params& params_;
  unsigned index_ = ptx::cluster_index();
};

// Shared memory holds the barriers, the stages, then the staging buffers. A stage is `full` once
// its copies have landed, and `empty` once every warp of the cluster has read it.
constexpr int kBarrierBytes = 16, kEmptyOffset = 8;
constexpr int kStagesOffset = kSwizzleAlignment;
static_assert(kMaxStages * kBarrierBytes <= kStagesOffset);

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
