// How Hopper's kernel cuts up a product. No choice here changes a bit of the result.
//
// wgmma multiplies a tall operand, of 64 rows for each warpgroup, by a wide one, whose rows are any
// multiple of 8. Usually the weights are the tall one, which suits any number of tokens. A flipped
// plan makes them the wide one, so that they divide evenly over the multiprocessors. Packed weights
// are always the tall one, which wgmma can take from registers.
#pragma once

#include <utility>

#include "gemm/gemm.h"

namespace qk::sm90 {

constexpr int kChunk = 64;  // values of K in a row of shared memory: 128 bytes, the widest swizzle
constexpr int kChunkBytes = 128;
constexpr int kWgmmaRows = 64;
// A narrow tile waits for memory, not for the tensor cores. It frees a stage as soon as it can, and
// stores its few results straight from registers.
constexpr int kNarrowest = 8, kWidestNarrow = 16;
constexpr int kPieceRows = 64;  // of the wide operand, whose results leave in one copy
constexpr int kGroupedWidth =
    256;  // large groups of plain weights are flipped, with this many rows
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
    return std::integer_sequence<int, 8, 16, 32, 40, 48, 56, 64, 72, 80, 88, 96, 104, 112, 120, 128,
                                 136, 144, 152, 160, 168, 176, 200, 208, 256>{};
  } else if constexpr (kForm == Form::kFlipped) {
    return std::integer_sequence<int, 32, 40, 64, 80, 96, 104, 112, 120, 136, 160, 176, 208, 256>{};
  } else if constexpr (kForm == Form::kGated) {
    return std::integer_sequence<int, 8, 16, 32, 64, 80, 112>{};
  } else {
    return std::integer_sequence<int, 24, 48, 64, 72, 80, 88, 96, 112>{};
  }
}

using PackedWidths = std::integer_sequence<int, 8, 16, 32, 64, 128, 256>;

// What the register file allows, at width / 2 accumulators a thread and twice that when gated.
// Packed gate and up rows share one wgmma.
constexpr int max_warpgroups(int width, Form form, bool packed) {
  return width * (is_gated(form) && !packed ? 2 : 1) <= 200 ? 3 : 2;
}

constexpr int max_group_rows(Form form, bool packed) {
  return is_gated(form) && packed ? kWgmmaRows / 2 : kWgmmaRows;
}

// The loop over packed weights is unrolled over this much of K, and has a word for each block.
constexpr int kPackedRound = 256, kPackedBlockShift = 7;

// A stage of packed weights holds their codes in lines, which the copy engine swizzles.
struct PackedStage {
  int chunks, line_bytes, lines, words;  // of a row

  QK_HOST_DEVICE constexpr PackedStage(int width, int bits)
      : chunks(width <= 32    ? 4
               : width <= 128 ? 2
                              : 1),
        line_bytes(chunks * kChunk * bits / 8 < kChunkBytes ? chunks * kChunk * bits / 8
                                                            : kChunkBytes),
        lines(chunks * kChunk * bits / 8 / line_bytes),
        words(ceil_div(chunks * kChunk, 1 << kPackedBlockShift)) {}
};

// A warpgroup cannot unpack while its own chain of wgmmas runs. So where a block has one thin tile,
// this many take turns at it, a round of K each, and hand the accumulators on.
constexpr int kRunners = 3, kWidestRelay = 32;

// A block normalises tokens by itself if it can have as many warps as rmsnorm would.
constexpr int kMostNormalizingWarps = 12, kNormVectors = 2;  // of a thread

// How one operand is cut.
struct Cut {
  int rows;     // of a tile
  int cluster;  // tiles of a cluster. It is a rectangle of up to four, and loads what they share
                // once.
  int count;    // of tiles, in clusters
};

// Scalar arithmetic delays a block's first copy, so this holds all that the host can work out.
struct Plan {
  Form form;
  int weight_bits;
  int width;
  int warpgroups;  // that multiply
  int group_rows;  // of the tall operand for each, up to kWgmmaRows. Of weights, a multiple of 8.
  int wide_rows;   // up to `width`
  Cut weights, tokens;
  int cluster;   // its blocks
  int clusters;  // that run
  bool has_relay;

  // How many of `tokens.count` are visited together, so that they stay in L2. Unless the
  // product is grouped, that is a wave of tiles or more.
  Divisor band, last_band;
  Divisor band_tiles;  // in clusters
  Divisor weight_rows;

  // A stage holds the chunks of the tall operand, then those of the wide one, then the words of
  // packed weights. Gated weights come twice.
  int chunks_per_stage;  // one if K ends inside a chunk
  int tall_bytes, wide_bytes, words_offset, stage_bytes;
  int steps;   // stages in all of K
  int stages;  // in shared memory

  int slots;  // of a warpgroup, for a piece of results each. With none, they leave from registers.
  int slot_bytes;
  int slots_offset;  // from the first stage. It is 0 if blocks have one tile, and so reuse stages.
  // Normalised tokens are in no stage. They lie whole at this offset.
  int normalized_offset;
  Divisor norm_warps;     // that rmsnorm would give a row
  int normalizing_warps;  // those that multiply, and any more that the rows need
  float inverse_k;
  int baton_offset;  // of the accumulators, between two runners
  int shared_bytes;

  int pace_cycles;           // from one stage's load to the next
  int prefetch_steps;        // brought to L2 while the kernel before still runs
  int last_steps;            // from these on, the next kernel may start
  bool loads_weights_early;  // into the stages, before the wait
  bool keeps_pace;           // after the kernel before has ended
  bool evicts_weights;       // from L2, before anything else
  bool is_transposed;        // there is one wave, and `band` counts its weights instead
  bool prefetches_residual;  // to L2, for each tile after the first

  bool is_packed() const { return weight_bits < Plain::kBits; }
  int matrices() const { return is_gated(form) ? 2 : 1; }
  // A stage costs a fixed time to turn over, and a large one is long in arriving.
  int stage_limit() const { return (width <= kWidestNarrow ? 48 : 32) << 10; }
  int64_t tiles() const { return int64_t(tokens.count) * weights.count * cluster; }
  int weight_chunk_bytes() const { return matrices() * weights.rows * kChunk * weight_bits / 8; }
  QK_HOST_DEVICE int consumers() const { return has_relay ? kRunners : warpgroups; }
  int blocks() const { return clusters * cluster; }
  int64_t waves() const { return ceil_div(tiles(), blocks()); }
};

// A plan that is filled in up to `has_relay`.
Plan choose_tiling(const GemmArgs& args, const Gpu& gpu);

Plan make_plan(const GemmArgs& args, const Gpu& gpu);

}  // namespace qk::sm90
