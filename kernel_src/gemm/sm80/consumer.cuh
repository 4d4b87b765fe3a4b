// The warps of the portable GEMM that multiply, and store.
#pragma once

#include "common/ptx/copy.cuh"
#include "common/ptx/mma.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/sm80/stage.cuh"
#include "gemm/unpack.cuh"

namespace qk::sm80 {

// A lane's share of a slice of K in eight rows of each half. `operand` gives mma's b0 or b1.
template <class T, class S, bool = S::kPacked>
struct Octet {
  uint32_t words[4];

  QK_DEVICE void load(uint32_t stage, int first_row, int octet, int slice, int) {
    const int lane = lane_index(), row = S::kTokens + lane / 16 * S::kHalf + first_row + lane % 8;
    const uint32_t first = stage + S::offset(row, slice * 2 + lane / 8 % 2);
    ptx::load_blocks(words, first + octet * 8 * S::kRowBytes);
  }

  QK_DEVICE uint32_t operand(int half, int which) const { return words[half * 2 + which]; }
};

template <class T, class S>
struct Octet<T, S, true> {
  using Format = typename S::Format;
  uint32_t codes[2][2], words[2];

  QK_DEVICE void load(uint32_t stage, int first_row, int octet, int slice, int block_shift) {
    const int run = S::run_with_word(slice * kMmaDepth / kRun, block_shift);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t row =
          stage + S::packed_row(half * S::kHalf + first_row + octet * 8 + lane_index() / 4);
      uint32_t (&own)[2] = codes[half];
      if constexpr (std::is_same_v<Format, Fp8>) {
        const uint32_t first = row + slice * kMmaDepth + lane_index() % 4 * 2;
        own[0] = ptx::load_halfword(first), own[1] = ptx::load_halfword(first + 8);
      } else {
        const uint32_t nibbles =
            ptx::load_word(row + slice / 2 * kVectorBytes + lane_index() % 4 * 4);
        own[0] = nibbles >> slice % 2 * 8, own[1] = own[0] >> 4;
      }
      words[half] = ptx::load_word(row + S::kCodeBytes + run * 4);
    }
  }

  QK_DEVICE uint32_t operand(int half, int which) const {
    return Unpacker<T, Format>{words[half]}(codes[half][which]);
  }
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
    const uint32_t tokens = stage_ + S::offset(token, slice * 2 + lane / 16);
    Operands& next = operands_[slice % 2];
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      ptx::load_blocks(next.tokens[s], tokens + s * kMmaRows * S::kRowBytes);
    }
#pragma unroll
    for (int o = 0; o < kOctets; ++o) {
      next.weights[o].load(stage_, first_row(), o, slice, args_.block_shift);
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
  static constexpr int kWidth = S::kHalf / S::kRowWarps, kOctets = kWidth / 8;
  static constexpr int kStrips = S::kTokens / S::kTokenWarps / kMmaRows;
  static_assert(kSlices % 2 == 0 && kWidth % 8 == 0);
  using Out = Epilogue<T, kWidth, true, kStrips>;

  struct Operands {
    uint32_t tokens[kStrips][4];
    Octet<T, S> weights[kOctets];
  };

  static QK_DEVICE int warp() { return threadIdx.x / kWarpSize; }
  static QK_DEVICE int first_token() { return warp() % S::kTokenWarps * kStrips * kMmaRows; }
  static QK_DEVICE int first_row() { return warp() / S::kTokenWarps * kWidth; }

  QK_DEVICE void multiply(const Operands& operands) {
    uint32_t weights[2 * kOctets][2];
#pragma unroll
    for (int i = 0; i < 4 * kOctets; ++i) {
      weights[i / 2][i % 2] = operands.weights[i / 4].operand(i / 2 % 2, i % 2);
    }
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i) {
        const uint32_t *a = operands.tokens[s], *b = weights[i];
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
      const int skipped = half * S::kHalf + first_row();
      const Part part{tile_.group.first_in_out, tile_.weights.first_column + skipped,
                      tile_.group.tokens, min(kWidth, tile_.weights.rows - skipped)};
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
