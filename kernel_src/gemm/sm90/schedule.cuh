// The order in which a block of Hopper's GEMM takes its tiles.
#pragma once

#include "gemm/sm90/pipeline.cuh"
#include "gemm/tiles.cuh"

namespace qk::sm90 {

// Where this block lies in its cluster's rectangle of tiles, which has 1, 2 or 4 along the weights.
struct Place {
  int weights, tokens;

  QK_DEVICE explicit Place(const Plan& plan)
      : weights(ptx::cluster_rank() & (plan.weights.cluster - 1)),
        tokens(ptx::cluster_rank() >> (plan.weights.cluster >> 1)) {}
};

// A band of tokens meets all the weights before the next band starts. In a grouped product each
// group is a band.
template <Grouping kGrouping>
class Schedule {
 public:
  QK_DEVICE explicit Schedule(const Params& params) : plan_(params.plan), args_(params.args) {}

  QK_DEVICE bool is_grouped() const {
    return kGrouping == Grouping::kMaybe ? bool(args_.groups) : kGrouping == Grouping::kAlways;
  }

  QK_DEVICE bool has_tile() const {
    if (!is_grouped()) return index_ < plan_.tokens.count * plan_.weights.count;
    const Groups& groups = args_.groups;
    return band() < groups.count && (!groups.list || groups.list[band()].tokens > 0);
  }

  // Returns whether there is another tile.
  QK_DEVICE bool advance() {
    index_ += plan_.clusters;
    return has_tile();
  }

  // Its group's tokens may be more than a tile. A block's first tile is quicker to find, because
  // it lies in the first band.
  template <bool kIsFirst = false>
  QK_DEVICE Tile tile() const {
    const Place place(plan_);
    const auto weights = [&](int column) {
      return WeightTile(args_, column * plan_.weights.cluster + place.weights, plan_.weight_rows);
    };
    const int bands = kIsFirst && !is_grouped() ? 0 : band();
    const int within = index_ - bands * plan_.band_tiles.value;
    if (is_grouped()) {
      Group group = args_.groups[bands];
      if (group.tokens == 0) group.expert = 0;
      return {weights(within), group};
    }
    const int first = bands * plan_.band.value;
    const bool is_last = !kIsFirst && first + plan_.band.value >= plan_.tokens.count;
    const int major = is_last ? within / plan_.last_band : within / plan_.band;
    const int minor = within - major * (is_last ? plan_.last_band.value : plan_.band.value);
    const bool is_transposed = kIsFirst && plan_.is_transposed;
    const int column = is_transposed ? minor : major, row = is_transposed ? major : first + minor;
    const int token = move_inside((row * plan_.tokens.cluster + place.tokens) * plan_.tokens.rows,
                                  plan_.tokens.rows, args_.m);
    return {weights(column), {0, args_.m - token, token, token}};
  }

 private:
  QK_DEVICE int band() const { return index_ / plan_.band_tiles; }

  const Plan& plan_;
  const GemmArgs& args_;
  int index_ = blockIdx.y;  // a row of the grid is a cluster
};

}  // namespace qk::sm90
