// A block of the portable GEMM: one tile of `out`, from a ring of shared-memory stages.
//
// The tokens are mma's tall operand. A tile's weights come in two halves: the gate's rows and the
// up projection's, or else two runs of rows of one matrix. So gating changes nothing in the loop.
#pragma once

#include "common/ptx/copy.cuh"
#include "common/ptx/grid.cuh"
#include "common/ptx/mma.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/tiles.cuh"

namespace qk::sm80 {

constexpr int kMmaRows = 16, kMmaDepth = 16;
constexpr int kLineBytes = 128;             // of shared memory, which spans all banks
constexpr int kMostSharedBytes = 99 << 10;  // of a block on sm_86, 89 and 120

// A tile has kTokens by kRows of the weights, and a stage kDepth of K. Its warps copy as well as
// multiply, unless there are kCopyWarps: a small tile is bound by the latency of its one chain of
// mmas, so nothing else should stand in that warp's way.
template <int tokens, int rows, int token_warps, int row_warps, int depth, int stages,
          int copy_warps>
struct Shape {
  static constexpr int kTokens = tokens, kRows = rows, kDepth = depth, kStages = stages;
  static constexpr int kTokenWarps = token_warps, kRowWarps = row_warps, kCopyWarps = copy_warps;
  static constexpr int kMmaWarps = kTokenWarps * kRowWarps, kWarps = kMmaWarps + kCopyWarps;
  static constexpr int kRowBytes = kDepth * 2, kStageBytes = (kTokens + kRows) * kRowBytes;
  static constexpr int kSharedBytes = kStages * kStageBytes;
  static_assert(kSharedBytes <= kMostSharedBytes && kStages > 2);
  static_assert(kRowBytes % kLineBytes == 0 && kTokens % (kTokenWarps * kMmaRows) == 0);

  // Where a vector of a row lies in a stage. Those of eight rows fall in different banks.
  static QK_DEVICE uint32_t offset(int row, int vector) {
    return row * kRowBytes + (vector ^ row % 8) * kVectorBytes;
  }
};

struct Params {
  GemmArgs args;
  int token_tiles, weight_tiles;
  Divisor weight_rows;  // of a tile, in each matrix
};

struct Tile {
  WeightTile weights;
  int first_token;
};

// One thread's share of the copies of kRows rows of a matrix, which start at kFirstRow of a stage.
template <class T, class S, int kFirstRow, int kRows>
class Copier {
 public:
  static constexpr int kThreads = (S::kCopyWarps > 0 ? S::kCopyWarps : S::kWarps) * kWarpSize;
  static constexpr int kVectors = S::kRowBytes / kVectorBytes, kRowStep = kThreads / kVectors;
  static constexpr int kCopies = kRows / kRowStep;
  static_assert(kRows % kRowStep == 0 && kFirstRow % 8 == 0);

  QK_DEVICE Copier(const Matrix& matrix, int first_row)
      : source_(matrix.at<T>(first_row + row(), vector() * kVectorLength<T>)),
        row_step_(kRowStep * matrix.stride),
        rows_(int(matrix.rows) - first_row - row()) {}

  // Part `part` of kParts of the stage that starts at `column`. What does not exist becomes zero.
  template <int kParts>
  QK_DEVICE void copy(int part, uint32_t stage, int column, int k) const {
    const int rows = column + vector() * kVectorLength<T> < k ? rows_ : 0;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (i * kParts / kCopies != part) continue;
      const int whole_octets = kFirstRow + i * kRowStep / 8 * 8;
      const uint32_t offset = S::offset(row() + i * kRowStep % 8, vector());
      ptx::copy_async(stage + offset + whole_octets * S::kRowBytes,
                      source_ + i * row_step_ + column, i * kRowStep < rows);
    }
  }

 private:
  static QK_DEVICE int row() { return threadIdx.x % kThreads / kVectors; }
  static QK_DEVICE int vector() { return threadIdx.x % kVectors; }

  const T* const source_;
  const int64_t row_step_;
  const int rows_;
};

// Fills the stages in turn: the tokens, then each half of the weights.
template <class T, class S>
class Producer {
 public:
  QK_DEVICE Producer(const GemmArgs& args, const Tile& tile, uint32_t ring)
      : tokens_(args.a, tile.first_token),
        first_(args.b[tile.weights.projection], tile.weights.first_row),
        second_(args.b[tile.weights.projection + args.gated],
                tile.weights.first_row + (args.gated ? 0 : kHalf)),
        k_(args.k),
        ring_(ring),
        stage_(ring) {}

  // Past the end of K it commits empty groups, so that waiting is the same to the end.
  template <int kParts = 1>
  QK_DEVICE void copy(int part = 0) {
    if (S::kCopyWarps == 0 || column_ < k_) {
      tokens_.template copy<kParts>(part, stage_, column_, k_);
      first_.template copy<kParts>(part, stage_, column_, k_);
      second_.template copy<kParts>(part, stage_, column_, k_);
    }
    if (part < kParts - 1) return;
    ptx::commit_copies();
    column_ += S::kDepth, stage_ += S::kStageBytes;
    if (stage_ == ring_ + S::kSharedBytes) stage_ = ring_;
  }

  QK_DEVICE void fill_all_stages_but_one() {
#pragma unroll 1
    for (int stage = 1; stage < S::kStages; ++stage) copy();
  }

  QK_DEVICE void wait_for_oldest_stage() const { ptx::wait_for_copies<S::kStages - 2>(); }

 private:
  static constexpr int kHalf = S::kRows / 2;

  const Copier<T, S, 0, S::kTokens> tokens_;
  const Copier<T, S, S::kTokens, kHalf> first_;
  const Copier<T, S, S::kTokens + kHalf, kHalf> second_;
  const int k_;
  const uint32_t ring_;
  uint32_t stage_;
  int column_ = 0;
};

// A warp that multiplies: kStrips of 16 tokens, by kWidth rows of each half of the weights.
template <class T, class S>
class Consumer {
 public:
  static constexpr int kSlices = S::kDepth / kMmaDepth;  // of a stage

  QK_DEVICE Consumer(const GemmArgs& args, const Tile& tile, uint32_t ring)
      : args_(args), tile_(tile), ring_(ring), stage_(ring) {
    for_each_half([&](const Out& out, float* sums) { out.load_residual(sums); });
  }

  // Takes this slice of the stage into registers, while multiplying the slice before.
  QK_DEVICE void turn(int slice) {
    const int lane = threadIdx.x % kWarpSize;
    const int token = first_token() + lane % kMmaRows;
    const int row = S::kTokens + lane / 16 * kHalf + first_row() + lane % 8;
    const uint32_t tokens = stage_ + S::offset(token, slice * 2 + lane / 16);
    const uint32_t weights = stage_ + S::offset(row, slice * 2 + lane / 8 % 2);
    Operands& next = operands_[slice % 2];
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      ptx::load_blocks(next.tokens[s], tokens + s * kMmaRows * S::kRowBytes);
    }
#pragma unroll
    for (int o = 0; o < kOctets; ++o) {
      ptx::load_blocks(next.weights[o], weights + o * 8 * S::kRowBytes);
    }
    multiply(operands_[1 - slice % 2]);
    if (slice < kSlices - 1) return;
    stage_ += S::kStageBytes;
    if (stage_ == ring_ + S::kSharedBytes) stage_ = ring_;
  }

  QK_DEVICE void finish() {
    multiply(operands_[1]);
    if (args_.gated) Out::apply_swiglu(sums_[0][0][0], sums_[1][0][0]);
    for_each_half([&](const Out& out, float* sums) {
      out.add_bias(sums);
      args_.fp32_out ? out.template store<float>(sums) : out.template store<T>(sums);
    });
  }

 private:
  static constexpr int kHalf = S::kRows / 2, kWidth = kHalf / S::kRowWarps, kOctets = kWidth / 8;
  static constexpr int kStrips = S::kTokens / S::kTokenWarps / kMmaRows;
  static_assert(kSlices % 2 == 0 && kWidth % 8 == 0);
  using Out = Epilogue<T, kWidth, true, kStrips>;

  struct Operands {
    uint32_t tokens[kStrips][4];
    uint32_t weights[kOctets][4];  // two words of each half
  };

  static QK_DEVICE int warp() { return threadIdx.x / kWarpSize; }
  static QK_DEVICE int first_token() { return warp() % S::kTokenWarps * kStrips * kMmaRows; }
  static QK_DEVICE int first_row() { return warp() / S::kTokenWarps * kWidth; }

  QK_DEVICE void multiply(const Operands& operands) {
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i) {
        const uint32_t *a = operands.tokens[s], *b = operands.weights[i / 2] + i % 2 * 2;
        ptx::mma<T>(sums_[i % 2][s][i / 2], a[0], a[1], a[2], a[3], b[0], b[1]);
      }
    }
  }

  // Calls f(epilogue, accumulators) for each half that has columns of its own in `out`.
  template <class F>
  QK_DEVICE void for_each_half(F f) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half == 1 && args_.gated) return;
      const int skipped = half * kHalf + first_row();
      const Part part{tile_.first_token, tile_.weights.first_column + skipped,
                      min(S::kTokens, args_.m - tile_.first_token),
                      min(kWidth, tile_.weights.rows - skipped)};
      f(Out(args_, part, first_token()), sums_[half][0][0]);
    }
  }

  const GemmArgs& args_;
  const Tile& tile_;
  const uint32_t ring_;
  uint32_t stage_;
  Operands operands_[2] = {};  // so the very first turn adds zeros
  float sums_[2][kStrips][kOctets][4] = {};
};

}  // namespace qk::sm80
