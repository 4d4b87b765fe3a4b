// A warp's chain of mmas over packed weights, for the narrowest tile.
//
// mma takes wgmma's operands and gives its bits, and delays the unpacking less. But its chain is
// slower than a relay's, and each warp reads the tokens for itself.
#pragma once

#include "common/ptx/mma.cuh"
#include "gemm/sm90/packed_rows.cuh"

namespace qk::sm90 {

template <class K>
class PackedWarp {
 public:
  using Sums = float[K::kWidth / 2];

  QK_DEVICE PackedWarp(const Params& params, uint32_t base, int warpgroup)
      : rows_(params.plan, warpgroup, base),
        rounds_(warp_uniform(params.args.k / kPackedRound)),
        chunk_bytes_(warp_uniform(params.plan.wide_rows * kChunkBytes)),
        normalizes_(K::normalizes(params)) {
    const Plan& plan = params.plan;
    const uint32_t first = normalizes_ ? base + kStagesOffset + plan.normalized_offset
                                       : stage_origin(base) + (1 + K::kGated) * plan.tall_bytes;
    const int token = min(lane_index() % 8, plan.wide_rows - 1);  // further lanes repeat the last
    tokens_at_ = held(first + token * kChunkBytes + lane_index() / 8 * kVectorBytes);
  }

  // A chunk is multiplied while the next is unpacked, so the chain runs on between two stages.
  //
  // An arrival can overtake this warp's loads, and the copy engine would then overwrite what they
  // are to read. So a stage is freed only once mmas have used all of it.
  QK_DEVICE void run(Sums& sums, Ring& ring, const Releaser& release) {
    static_assert(PackedStage(K::kWidth, K::Format::kBits).chunks == kRoundChunks);
    Operands last = {};      // so the very first turn adds zeros
    uint32_t finishing = 0;  // a stage whose last chunk is still to be multiplied
    int round = 0;
#pragma unroll 1
    do {
      const uint32_t stage =
          normalizes_ ? round * kRoundChunks * chunk_bytes_ : ring.data * ptx::kOperandUnit;
      ptx::barrier_wait(ring.full, ring.parity);
      // The first pass through a loop waits for its instructions, behind the loads of the weights.
#pragma unroll 1
      for (unsigned block = 0; block < kRoundChunks / kBlockChunks; ++block) {
        release(block == 1 ? finishing : 0);
        rows_.load(ring.data, block * kBlockChunks);
#pragma unroll
        for (unsigned i = 0; i < kBlockChunks; ++i) {
          const unsigned chunk = block * kBlockChunks + i;
          Operands next;
          load_tokens(next, stage + chunk * chunk_bytes_);
          multiply(sums, last);
          rows_.unpack(next.weights, chunk);
          if (i + 1 < kBlockChunks) rows_.load(ring.data, chunk + 1);
          last = next;
        }
      }
      ptx::barrier_arrive(ring.full + kWordsReadOffset);
      finishing = ring.full;
      ring.advance();
    } while (++round < rounds_);
    multiply(sums, last);
    ptx::publish_to_tma();  // since nothing else keeps the arrival after those mmas
    release(finishing);
  }

 private:
  struct Operands {
    ChunkOperands weights;
    uint32_t tokens[2][4];  // two steps in each
  };

  QK_DEVICE void load_tokens(Operands& operands, uint32_t chunk) const {
    const uint32_t first = ptx::swizzled<kChunkBytes>(chunk + tokens_at_);
    ptx::load_blocks(operands.tokens[0], first);
    ptx::load_blocks(operands.tokens[1], first ^ kChunkBytes / 2);
  }

  static QK_DEVICE void multiply(Sums& sums, const Operands& operands) {
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
      const uint32_t *a = operands.weights[step], *b = operands.tokens[step / 2] + step % 2 * 2;
      ptx::mma<typename K::T>(sums, a[0], a[1], a[2], a[3], b[0], b[1]);
    }
  }

  PackedRows<K, 2> rows_;
  const int rounds_;
  const uint32_t chunk_bytes_;
  const bool normalizes_;
  uint32_t tokens_at_;  // but for the stage and the swizzle
};

}  // namespace qk::sm90
