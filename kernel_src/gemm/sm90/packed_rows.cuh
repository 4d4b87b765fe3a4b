// A warp's rows of packed weights, on their way from a stage to the tall operand of mma or wgmma.
//
// A thread's two rows are 32 apart, not 8, so that all four warps share the work of a thin tile.
// When gated, they are a row of the gate and the same row of the up projection.
#pragma once

#include "gemm/sm90/pipeline.cuh"
#include "gemm/unpack.cuh"

namespace qk::sm90 {

constexpr int kPackedRowsApart = kWgmmaRows / 2;
constexpr int kRoundChunks = kPackedRound / kChunk,
              kBlockChunks = (1 << kPackedBlockShift) / kChunk;

using ChunkOperands = uint32_t[kChunkSteps][4];

// Stages are named as wgmma's operands are, which leaves out these bits of an address.
QK_DEVICE uint32_t stage_origin(uint32_t base) {
  return base - ptx::wgmma_operand(base) * ptx::kOperandUnit;
}

// With one half, the second rows are never stored. `chunk` is counted within a round.
template <class K, int kHalves>
class PackedRows {
 public:
  QK_DEVICE PackedRows(const Plan& plan, int warpgroup, uint32_t base)
      : lines_apart_(plan.weights.rows * kLineBytes) {
    const uint32_t origin = stage_origin(base);
    const int lane = lane_index();
    // Warps past the tile's last rows repeat those.
    const auto row_of = [&](int half, int in_octet) {
      const int row =
          warp_index() % kWarpgroupWarps * 8 + (K::kGated ? 0 : half * kPackedRowsApart);
      return warpgroup * plan.group_rows + min(row, plan.group_rows - 8) + in_octet;
    };
    const auto codes_of = [&](int half, int in_octet, int byte) {
      const int matrix = K::kGated ? half * plan.tall_bytes : 0;
      return origin +
             ptx::swizzled<kLineBytes>(matrix + row_of(half, in_octet) * kLineBytes + byte);
    };
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const int row = (K::kGated ? half * plan.weights.rows : 0) + row_of(half, lane / 4);
      words_at_[half] = held(origin + plan.words_offset + row * kWords * 4);
      codes_at_[half] = held(kIsFp8 ? codes_of(half, lane / 4, lane % 4 * 2)
                                    : codes_of(lane / 16, lane % 8, lane / 8 % 2 * kVectorBytes));
    }
  }

  QK_DEVICE void load(uint32_t stage_operand, unsigned chunk) {
    const uint32_t stage = stage_operand * ptx::kOperandUnit;
    const unsigned byte = chunk % kChunks * kChunk * Format::kBits / 8;
    const uint32_t line = stage + byte / kLineBytes * lines_apart_;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      if (starts_block(chunk)) {
        words_[half] = ptx::load_word(stage + words_at_[half] + chunk % kChunks / kBlockChunks * 4);
      }
      if constexpr (kIsFp8) {
#pragma unroll
        for (int i = 0; i < 2 * kChunkSteps; ++i) {
          const unsigned vector = byte % kLineBytes + i / 2 * kVectorBytes;
          codes_[half * 2 * kChunkSteps + i] =
              ptx::load_halfword(line + (codes_at_[half] ^ vector) + i % 2 * 8);
        }
      }
    }
    if constexpr (!kIsFp8) ptx::load_blocks(codes_, line + (codes_at_[0] ^ byte));
  }

  QK_DEVICE void unpack(ChunkOperands& operands, unsigned chunk) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      if (starts_block(chunk)) unpackers_[half] = Unpacker<T, Format>{words_[half]};
#pragma unroll
      for (int i = 0; i < 2 * kChunkSteps; ++i) {
        const uint32_t codes =
            kIsFp8 ? codes_[half * 2 * kChunkSteps + i] : codes_[half * 2 + i / 4] >> i % 4 * 4;
        operands[i / 2][i % 2 * 2 + half] = unpackers_[half](codes);
        // Any value will do, and this one is in a register already.
        if (kHalves == 1) operands[i / 2][i % 2 * 2 + 1] = codes;
      }
    }
  }

 private:
  using T = typename K::T;
  using Format = typename K::Format;
  static constexpr PackedStage kStage{K::kWidth, Format::kBits};
  static constexpr int kChunks = kStage.chunks, kLineBytes = kStage.line_bytes,
                       kWords = kStage.words;
  static constexpr bool kIsFp8 = std::is_same_v<Format, Fp8>;

  static QK_DEVICE bool starts_block(unsigned chunk) { return chunk % kBlockChunks == 0; }

  const int lines_apart_;
  uint32_t codes_at_[kHalves], words_at_[kHalves];
  uint32_t codes_[kIsFp8 ? kHalves * 2 * kChunkSteps : 4], words_[kHalves];
  Unpacker<T, Format> unpackers_[kHalves];
};

}  // namespace qk::sm90
