// The order in which a block of Hopper's GEMM takes its tiles.
#pragma once

#include "gemm/sm90/pipeline.cuh"
#include "gemm/tiles.cuh"

namespace qk::sm90 {

struct Tile {
  WeightTile weights;
  int first_token;
  int tokens;  // from first_token on, which may be more than a tile
};

// Where this block lies in its cluster's rectangle of tiles.
struct Place {
  int weights, tokens;

  QK_DEVICE explicit Place(const Plan& plan)
      : weights(ptx::cluster_rank() & (plan.weights.cluster - 1)),
        tokens(ptx::cluster_rank() >> (plan.weights.cluster >> 1)) {}
};

// Clusters have 1, 2 or 4 blocks.
QK_DEVICE int own_cluster(const Plan& plan) { return blockIdx.x >> (plan.cluster >> 1); }

// A band of tokens meets all the weights before the next band starts.
class Bands {
 public:
  static constexpr bool kGrouped = false;

  QK_DEVICE explicit Bands(const Params& params) : params_(params) {}

  // Returns whether there is another tile.
  QK_DEVICE bool advance() {
    index_ += params_.plan.clusters;
    return index_ < params_.plan.tokens.count * params_.plan.weights.count;
  }

  QK_DEVICE Tile tile() const {
    const Plan& plan = params_.plan;
    const int bands = index_ / plan.band_tiles;
    const int first = bands * plan.band.value, within = index_ - bands * plan.band_tiles.value;
    const bool is_last = first + plan.band.value >= plan.tokens.count;
    const int column = is_last ? within / plan.last_band : within / plan.band;
    const int row = first + within - column * (is_last ? plan.last_band.value : plan.band.value);
    const Place place(plan);
    const int token = move_inside((row * plan.tokens.cluster + place.tokens) * plan.tokens.rows,
                                  plan.tokens.rows, params_.args.m);
    return {
        WeightTile(params_.args, column * plan.weights.cluster + place.weights, plan.weight_rows),
        token, params_.args.m - token};
  }

 private:
  const Params& params_;
  int index_ = own_cluster(params_.plan);
};

// Each group is a band. It reads their list, so it must come after wait_for_previous_kernel.
class ListedGroups {
 public:
  static constexpr bool kGrouped = true;

  QK_DEVICE explicit ListedGroups(const Params& params) : params_(params) {}

  QK_DEVICE bool has_tile() const {
    const Groups& groups = params_.args.groups;
    return band() < groups.count && groups.list[band()].tokens > 0;
  }

  QK_DEVICE bool advance() {
    index_ += params_.plan.clusters;
    return has_tile();
  }

  QK_DEVICE Tile tile() const {
    const Plan& plan = params_.plan;
    const Group group = params_.args.groups.list[band()];
    const int column = index_ - band() * plan.band_tiles.value;
    WeightTile weights(params_.args, column * plan.weights.cluster + Place(plan).weights,
                       plan.weight_rows);
    weights.first_row += group.expert * params_.expert_rows;
    return {weights, group.first_in_a, group.tokens};
  }

 private:
  QK_DEVICE int band() const { return index_ / params_.plan.band_tiles; }

  const Params& params_;
  int index_ = own_cluster(params_.plan);
};

}  // namespace qk::sm90
