// The copies that fill the stages of the portable GEMM. What does not exist becomes zero.
#pragma once

#include <type_traits>

#include "common/ptx/copy.cuh"
#include "common/vector.cuh"
#include "gemm/sm80/stage.cuh"

namespace qk::sm80 {

// One thread's share of the copies of kRows 16-bit rows, which start at kFirstRow of a stage.
template <class T, class S, int kFirstRow, int kRows>
class Copier {
 public:
  static constexpr int kVectors = S::kRowBytes / kVectorBytes,
                       kRowStep = S::kCopyThreads / kVectors;
  static constexpr int kCopies = kRows / kRowStep;
  static_assert(kRows % kRowStep == 0 && kFirstRow % 8 == 0);

  QK_DEVICE Copier(const Matrix& matrix, int first_row, int rows)
      : source_(matrix.at<T>(first_row + row(), vector() * kVectorLength<T>)),
        row_step_(kRowStep * matrix.stride),
        rows_(rows - row()) {}

  QK_DEVICE Copier(const GemmArgs& args, int expert, int index, int first_row)
      : Copier(args.weight_of(expert, index), first_row, int(args.b[index].rows) - first_row) {}

  // Part `part` of kParts of the stage that starts at `column`.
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
  static QK_DEVICE int row() { return threadIdx.x % S::kCopyThreads / kVectors; }
  static QK_DEVICE int vector() { return threadIdx.x % kVectors; }

  const T* const source_;
  const int64_t row_step_;
  const int rows_;
};

// The same for one half of a tile's packed weights, with their words.
template <class S, int kWhichHalf>
class PackedCopier {
 public:
  QK_DEVICE PackedCopier(const GemmArgs& args, int expert, int index, int first_row)
      : codes_(args.weight_of(expert, index)),
        scales_(args.scales_of(expert, index)),
        first_row_(first_row),
        block_shift_(args.block_shift) {}

  template <int kParts>
  QK_DEVICE void copy(int part, uint32_t stage, int column, int k) const {
    if (part != kWhichHalf * kParts / 2) return;
    for_each<S::kCodeBytes / kVectorBytes>(stage, [&](uint32_t target, int row, int vector) {
      const int first = column + vector * kVectorColumns;
      ptx::copy_async(target + vector * kVectorBytes,
                      codes_.at<char>(row, first / (8 / Format::kBits)),
                      row < codes_.rows && first < k);
    });
    for_each<S::kRuns>(stage, [&](uint32_t target, int row, int run) {
      if (S::run_with_word(run, block_shift_) != run) return;
      const int first = column + run * kRun;
      ptx::copy_word_async(target + S::kCodeBytes + run * 4,
                           scales_.of_row<Format>(row) + (first >> block_shift_),
                           row < codes_.rows && first < k);
    });
  }

 private:
  using Format = typename S::Format;
  static constexpr int kVectorColumns = kVectorBytes * 8 / Format::kBits;

  // Calls f(row's place in the stage, row, piece) for this thread's share of kPieces in each row.
  template <int kPieces, class F>
  QK_DEVICE void for_each(uint32_t stage, F f) const {
    constexpr int kRowStep = S::kCopyThreads / kPieces;
    const int thread = threadIdx.x % S::kCopyThreads;
#pragma unroll
    for (int first = 0; first < S::kHalf; first += kRowStep) {
      const int row = first + thread / kPieces;
      if (S::kHalf % kRowStep != 0 && row >= S::kHalf) return;
      f(stage + S::packed_row(kWhichHalf * S::kHalf + row), first_row_ + row, thread % kPieces);
    }
  }

  const Matrix codes_;
  const Scales scales_;
  const int first_row_, block_shift_;
};

// Fills the stages in turn: the tokens, then each half of the weights.
template <class T, class S>
class Producer {
 public:
  QK_DEVICE Producer(const GemmArgs& args, const Tile& tile, uint32_t ring)
      : tokens_(args.a, tile.group.first_in_a, tile.group.tokens),
        first_(args, tile.group.expert, tile.weights.projection, tile.weights.first_row),
        second_(args, tile.group.expert, tile.weights.projection + args.gated,
                tile.weights.first_row + (args.gated ? 0 : S::kHalf)),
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
  template <int kWhich>
  using HalfCopier = std::conditional_t<S::kPacked, PackedCopier<S, kWhich>,
                                        Copier<T, S, S::kTokens + kWhich * S::kHalf, S::kHalf>>;

  const Copier<T, S, 0, S::kTokens> tokens_;
  const HalfCopier<0> first_;
  const HalfCopier<1> second_;
  const int k_;
  const uint32_t ring_;
  uint32_t stage_;
  int column_ = 0;
};

}  // namespace qk::sm80
