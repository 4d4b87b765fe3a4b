// How Hopper's kernel cuts up a product. No choice here changes a bit of the result.
//
// wgmma multiplies a tall operand, of 64 rows for each warpgroup, by a wide one, whose rows are any
// multiple of 8. Usually the weights are the tall one, which suits any number of tokens. A flipped
// plan makes them the wide one, so that they divide evenly over the multiprocessors.
#pragma once

#include <utility>

#include "gemm/gemm.h"

namespace qk::sm90 {

constexpr int kChunk = 64;  // values of K in a row of shared memory: 128 bytes, the widest swizzle
constexpr int kChunkBytes = 128;
constexpr int kWgmmaRows = 64;
// A narrow tile waits for memory, not for the tensor cores. It frees a stage as soon as it can, and
// stores its few results straight from registers.
constexpr int kWidestNarrow = 16;
constexpr int kPieceRows = 64;      // of the wide operand, whose results leave in one copy
constexpr int kGroupedWidth = 256;  // a grouped product is flipped, with this many weight rows
constexpr int kMaxStages = 16;
constexpr int kSwizzleAlignment = 1024;

// A gated product multiplies two tall operands by the tokens. Flipped, it has one wgmma of twice
// the width, the gate's rows and then the up projection's.
enum class Form { kUsual, kGated, kFlipped, kGatedFlipped };

QK_HOST_DEVICE constexpr bool is_gated(Form form) {
  return form == Form::kGated || form == Form::kGatedFlipped;
}

QK_HOST_DEVICE constexpr bool is_flipped(Form form) {
  return form == Form::kFlipped || form == Form::kGatedFlipped;
}

// The widths of wgmma that each form has. Each is a kernel of its own, so there are only those that
// a sweep would miss.
template <Form kForm>
constexpr auto widths() {
  if constexpr (kForm == Form::kUsual) {
    return std::integer_sequence<int, 8, 16, 32, 48, 64, 72, 80, 88, 96, 104, 112, 120, 128, 136,
                                 144, 160, 168, 192, 200, 208, 256>{};
  } else if constexpr (kForm == Form::kFlipped) {
    return std::integer_sequence<int, 24, 32, 40, 48, 72, 80, 96, 104, 112, 160, 208, 256>{};
  } else if constexpr (kForm == Form::kGated) {
    return std::integer_sequence<int, 8, 16, 32, 64, 80, 112>{};
  } else {
    return std::integer_sequence<int, 24, 48, 64, 72, 80, 96, 112>{};
  }
}

// What the register file allows, at width / 2 accumulators a thread and twice that when gated.
constexpr int max_warpgroups(int width, Form form) {
  return width * (is_gated(form) ? 2 : 1) <= 200 ? 3 : 2;
}

// How one operand is cut.
struct Cut {
  int rows;     // of a tile
  int cluster;  // tiles of a cluster, 1, 2 or 4. It is a rectangle of tiles, and loads what they
                // share once.
  int count;    // of tiles, in clusters
};

// Scalar arithmetic delays a block's first copy, so this holds all that the host can work out.
struct Plan {
  Form form;
  int width;
  int warpgroups;  // that multiply
  int group_rows;  // of the tall operand for each, up to kWgmmaRows. Of weights, a multiple of 8.
  int wide_rows;   // up to `width`
  Cut weights, tokens;
  int cluster;   // its blocks
  int clusters;  // that run

  // How many of `tokens.count` are visited together, so that they stay in L2.
  Divisor band, last_band;
  Divisor band_tiles;  // in clusters
  Divisor weight_rows;

  // A stage holds the chunks of the tall operand, then those of the wide one. Gated weights come
  // twice.
  int chunks_per_stage;  // one if K ends inside a chunk
  int tall_bytes, wide_bytes, stage_bytes;
  int steps;   // stages in all of K
  int stages;  // in shared memory

  int slots;  // of a warpgroup, for a piece of results each. With none, they leave from registers.
  int slot_bytes;
  int slots_offset;  // from the first stage. It is 0 if blocks have one tile, and so reuse stages.
  int shared_bytes;

  int prefetch_steps;  // brought to L2 while the kernel before still runs
  bool weights_read_once;
  bool prefetches_residual;  // to L2, for each tile after the first

  int matrices() const { return is_gated(form) ? 2 : 1; }
  int64_t tiles() const { return int64_t(tokens.count) * weights.count * cluster; }
  int blocks() const { return clusters * cluster; }
  int64_t waves() const { return ceil_div(tiles(), blocks()); }
};

// A plan that is filled in up to `clusters`.
Plan choose_tiling(const GemmArgs& args, const Gpu& gpu);

Plan make_plan(const GemmArgs& args, const Gpu& gpu);

}  // namespace qk::sm90
