// A model of the time that a plan takes, in a multiprocessor's cycles. It is fitted to rank plans,
// so its differences mean more than its totals.
#pragma once

#include <algorithm>
#include <cmath>

#include "gemm/sm90/plan.h"

namespace qk::sm90 {

// benchmarks/tuning/fit.py writes these values. A row is one chunk of K.
struct Costs {
  double wgmma_column = 0.605;  // in the tensor cores
  double idle_boost = 0.123;    // of their clock, per share of idle multiprocessors
  double tall_read = 16.2;      // from shared memory, for one wgmma
  double column_read = 0.157;
  double row_write = 0.449;  // for which a copy keeps wgmma from shared memory
  double chunk = 12.3;
  double few_stages = 0.232;  // share of time added if no more than three fit
  double drift = 0.000122;    // and for each chunk, if clusters read the same weights apart

  double token_row = 1.31;  // to reach a block
  double weight_row = 1.36;
  double gated_stage = 225;         // the least if flipped, when a stage is always one chunk
  double l2_row = 0.0224;           // to leave L2, which all blocks share
  double multicast = 1.2;           // beside a plain copy
  double unmerged = 0.536;          // share of the requests for tokens that L2 does not merge
  double unmerged_tile = 0.0301;    // more of them, for each tile of tokens
  double unmerged_weights = 0.716;  // share of those for weights, in a grid without clusters

  double idle = 0.402;         // slows memory, per share of idle multiprocessors
  double reread = 0.21;        // and if several clusters read the same weights
  double tail = 0.0873;        // and per share of the waves that is empty
  double short_runs = 0.0136;  // and if a stage takes only a chunk of each row

  double tile = 251;     // to start and to store
  double column = 10.6;  // more, for each of a warpgroup's columns
  double gated_column = 26.9;
  double fp32_column = 6.32;  // if flipped

  double wave = 307;  // for which memory waits
  double start = 4280;
  double cluster = 498;
  double late_block = 907;    // if a block must wait for the kernel before to leave
  double shared_block = 639;  // if it need not, but shares its multiprocessor
  double late_memory = 2550;

  double packed_chunk = 11.8;  // the least for its wgmmas
  double packed_fp8 = 109;     // to unpack 32 rows
  double packed_int4 = 58.2;
  double packed_unhidden = 0.826;  // share of that which another warpgroup's wgmmas do not hide
  double packed_alone = 0.282;     // more for a chunk, if no other warpgroup works meanwhile
  double packed_baton = 18.7;      // in place of both, in a relay
  double packed_baton_column = 0.633;
  double packed_mma = 69.7;  // for a chunk's mmas, in the narrowest tile
  double packed_mma_unhidden = 0.758;
  double packed_tile = 7810;
};

// The 8-norm: limits that are close do not overlap perfectly.
template <class... Limits>
double soft_maximum(Limits... limits) {
  const auto square = [](double value) { return value * value; };
  return std::sqrt(std::sqrt(std::sqrt((square(square(square(limits))) + ...))));
}

class CostModel {
 public:
  CostModel(const Plan& plan, const GemmArgs& args, const Gpu& gpu, const Costs& costs)
      : plan_(plan), args_(args), gpu_(gpu), costs_(costs) {}

  // No more than the cycles of this plan, or of the same tiles in clusters.
  double floor() const { return costs_.start + chunks_ * waves_ * arithmetic() + waves_ * ends(); }

  double cycles() const {
    const double tensor = std::max({arithmetic(), shared_memory(), unpacking()}) + costs_.chunk;
    const double copies = std::max(costs_.weight_row * weights_ + costs_.token_row * tokens_,
                                   (plan_.form == Form::kGatedFlipped) * costs_.gated_stage);
    const double chunk = soft_maximum(waves_ * tensor, waves_ * copies, l2()) * stalls();
    const double blocks =
        costs_.start + is_late() * costs_.late_block + chunks_ * chunk + waves_ * ends();
    // The sweep times no product with a norm. In a step, those lose more with each wave.
    const double wave = costs_.wave * (args_.norm.weight ? 4 : 1);
    const double weights =
        is_late() * costs_.late_memory + chunks_ * memory() + waves_ * wave + ends();
    return soft_maximum(blocks, weights) + (plan_.cluster > 1) * costs_.cluster +
           shares_multiprocessors() * costs_.shared_block;
  }

 private:
  // Unless two grids fit side by side, or two blocks on a multiprocessor.
  bool is_late() const {
    const double bytes = waves_ * chunks_ * chunk_bytes();
    return 2 * plan_.blocks() > room() && 2 * bytes > gpu_.shared_bytes_per_block;
  }

  // With the kernel before. In a step that one is of another kind, and no sweep has timed it.
  bool shares_multiprocessors() const {
    return !args_.has_settled_weights && !is_late() && 2 * plan_.blocks() > room();
  }

  double stalls() const {
    const int slots = (waves_ > 1) * plan_.warpgroups * plan_.group_rows * kPieceRows * 2;
    const bool has_few_stages = 4 * chunk_bytes() + slots > gpu_.shared_bytes_per_block;
    const bool may_drift = plan_.weights.cluster > 1 && plan_.tokens.count > 1;
    return 1 + has_few_stages * costs_.few_stages + may_drift * costs_.drift * chunks_ / waves_;
  }

  // Normalised tokens are in no stage.
  double chunk_bytes() const { return (weights_ + !args_.norm.weight * tokens_) * kChunkBytes; }
  int room() const { return gpu_.resident_clusters[plan_.cluster] * plan_.cluster; }
  double idle() const { return 1 - tiles_ / (waves_ * gpu_.multiprocessors); }

  // The next three are for one chunk of a tile.
  double arithmetic() const {
    return kChunk / 16 * plan_.warpgroups * columns_ * costs_.wgmma_column *
           (1 - costs_.idle_boost * idle());
  }

  double shared_memory() const {
    const int tall_operands = plan_.form == Form::kGated && !plan_.is_packed() ? 2 : 1;
    const double reads =
        tall_operands * costs_.tall_read * density_ + columns_ * costs_.column_read;
    return kChunk / 16 * plan_.warpgroups * reads + costs_.row_write * (weights_ + tokens_);
  }

  double unpacking() const {
    if (!plan_.is_packed()) return 0;
    const bool is_half = plan_.has_relay && !args_.gated && plan_.group_rows <= kWgmmaRows / 2;
    const double rows = (is_half ? 1 : 2) *
                        (plan_.weight_bits == Fp8::kBits ? costs_.packed_fp8 : costs_.packed_int4);
    if (!plan_.has_relay && plan_.width == kNarrowest) {
      return plan_.warpgroups * (rows * costs_.packed_mma_unhidden + costs_.packed_mma);
    }
    const double own = std::max(costs_.packed_chunk, arithmetic() / plan_.warpgroups);
    const double waits = plan_.has_relay
                             ? costs_.packed_baton + costs_.packed_baton_column * plan_.width
                             : rows + costs_.packed_alone;
    return std::max(own + waits, plan_.warpgroups * (own + rows * costs_.packed_unhidden));
  }

  // The next two are for one chunk of all tiles.
  double l2() const {
    const auto sent = [&](int sharers, double alone) {
      return sharers > 1 ? costs_.multicast / sharers : alone;
    };
    const int token_tiles = plan_.tokens.count * plan_.tokens.cluster;
    const double unmerged = std::min(1.0, costs_.unmerged + costs_.unmerged_tile * token_tiles);
    const bool weights_merge = plan_.cluster == 1 && token_tiles > 1;
    const double rows =
        weights_ * sent(plan_.tokens.cluster, weights_merge ? costs_.unmerged_weights : 1) +
        tokens_ * sent(plan_.weights.cluster, unmerged);
    // Groups of multiprocessors share a path to L2, and only a small grid is dealt out evenly.
    const double readers = 2 * plan_.blocks() <= room() ? tiles_ : waves_ * gpu_.multiprocessors;
    return readers * rows * costs_.l2_row;
  }

  double memory() const {
    const bool has_short_runs = !plan_.is_packed() && 2 * chunk_bytes() > plan_.stage_limit();
    const double tail = 1 - tiles_ / (waves_ * plan_.blocks());
    const double slowdown = 1 + costs_.idle * idle() + costs_.reread * (plan_.tokens.count > 1) +
                            costs_.tail * tail + costs_.short_runs * has_short_runs;
    return density_ * plan_.matrices() * args_.n * kChunkBytes / gpu_.memory_bytes_per_cycle *
           slowdown;
  }

  // Of a tile.
  double ends() const {
    const double column = costs_.column + args_.gated * costs_.gated_column +
                          (args_.fp32_out && is_flipped(plan_.form)) * costs_.fp32_column;
    return costs_.tile + plan_.is_packed() * costs_.packed_tile +
           column * plan_.width * plan_.warpgroups;
  }

  const Plan& plan_;
  const GemmArgs& args_;
  const Gpu& gpu_;
  const Costs& costs_;
  const double tiles_ = plan_.tiles(), waves_ = plan_.waves(), chunks_ = ceil_div(args_.k, kChunk);
  const double density_ = double(plan_.weight_bits) / Plain::kBits;
  const double columns_ = (plan_.is_packed() ? 1 : plan_.matrices()) * plan_.width;  // of wgmmas
  const double weights_ = density_ * plan_.matrices() * plan_.weights.rows,
               tokens_ = plan_.tokens.rows;
};

}  // namespace qk::sm90
