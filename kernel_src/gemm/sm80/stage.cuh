// What the threads of the portable GEMM agree on: a block's tile, and the stages in shared memory.
//
// The tokens are mma's tall operand. A tile's weights come in two halves: the gate's rows and the
// up projection's, or else two runs of rows of one matrix. So gating changes nothing in the loop.
#pragma once

#include "common/warp.cuh"
#include "gemm/tiles.cuh"

namespace qk::sm80 {

constexpr int kMmaRows = 16, kMmaDepth = 16;
constexpr int kLineBytes = 128;             // of shared memory, which spans all banks
constexpr int kMostSharedBytes = 99 << 10;  // of a block on sm_86, 89 and 120

// A tile has kTokens by kRows of the weights, and a stage kDepth of K. Its warps copy as well as
// multiply, unless there are kCopyWarps: a small tile is bound by the latency of its one chain of
// mmas, so nothing else should stand in that warp's way.
template <class F, int tokens, int rows, int token_warps, int row_warps, int depth, int stages,
          int copy_warps>
struct Shape {
  using Format = F;
  static constexpr int kTokens = tokens, kRows = rows, kDepth = depth, kStages = stages;
  static constexpr int kTokenWarps = token_warps, kRowWarps = row_warps, kCopyWarps = copy_warps;
  static constexpr int kMmaWarps = kTokenWarps * kRowWarps, kWarps = kMmaWarps + kCopyWarps;
  static constexpr int kCopyThreads = (kCopyWarps > 0 ? kCopyWarps : kWarps) * kWarpSize;
  static constexpr int kHalf = kRows / 2;
  static constexpr int kRowBytes = kDepth * 2;

  // A packed row holds its codes, then room for a word for each run of them. It is an odd number of
  // vectors long, so that eight rows fall in different banks.
  static constexpr bool kPacked = Format::kBits < 16;
  static constexpr int kCodeBytes = kDepth * Format::kBits / 8, kRuns = kDepth / kRun;
  static constexpr int kWeightRowBytes =
      kPacked ? (ceil_div(kCodeBytes + kRuns * 4, kVectorBytes) | 1) * kVectorBytes : kRowBytes;

  static constexpr int kStageBytes = kTokens * kRowBytes + kRows * kWeightRowBytes;
  static constexpr int kSharedBytes = kStages * kStageBytes;
  static_assert(kSharedBytes <= kMostSharedBytes && kStages > 2);
  static_assert(kRowBytes % kLineBytes == 0 && kTokens % (kTokenWarps * kMmaRows) == 0);

  // Where a vector of a 16-bit row lies in a stage. Those of eight rows fall in different banks.
  static QK_DEVICE uint32_t offset(int row, int vector) {
    return row * kRowBytes + (vector ^ row % 8) * kVectorBytes;
  }

  static QK_DEVICE uint32_t packed_row(int row) {
    return kTokens * kRowBytes + row * kWeightRowBytes;
  }

  // The runs of a block share the word of its first run in the stage.
  static QK_DEVICE int run_with_word(int run, int block_shift) {
    return run & ~0u << (block_shift - kRunShift);
  }
};

struct Params {
  GemmArgs args;
  int token_tiles, weight_tiles;
  Divisor weight_rows;  // of a tile, in each matrix
};

}  // namespace qk::sm80
