// A tile's chain of wgmmas over packed weights, by one warpgroup or by a relay of them.
#pragma once

#include "gemm/sm90/packed_rows.cuh"

namespace qk::sm90 {

template <class K, int kHalves>
class PackedChain {
 public:
  using Sums = float[K::kWidth / 2];

  QK_DEVICE PackedChain(const Params& params, uint32_t base, Ring& ring, const Releaser& release,
                        int warpgroup)
      : rows_(params.plan, warpgroup, base),
        ring_(ring),
        release_(release),
        rounds_(warp_uniform(params.args.k / kPackedRound)),
        wide_size_(warp_uniform(params.plan.wide_rows * kRowSize)),
        codes_size_(warp_uniform((1 + K::kGated) * params.plan.tall_bytes / ptx::kOperandUnit)),
        normalized_(K::normalizes(params) ? normalized_tokens(params.plan, base) : 0) {}

  // A chunk is unpacked while the tensor cores have the one before. `meanwhile` runs while they
  // finish.
  template <class Meanwhile>
  QK_DEVICE void run(Sums& sums, Meanwhile meanwhile) {
    // A narrow wgmma is too short to hide a load behind, and a wide one too long to delay.
    constexpr bool kLoadsAhead = kStageChunks == kRoundChunks;
    ChunkOperands operands[2] = {};
    uint32_t finishing = 0;  // a stage whose last chunk is still being read
    ptx::pin(sums);
    load(0);
    int round = 0;
#pragma unroll 1
    do {
#pragma unroll
      for (int chunk = 0; chunk < kRoundChunks; ++chunk) {
        const bool has_next = chunk + 1 < kRoundChunks || round + 1 < rounds_;
        const uint32_t wide = tokens(round, chunk), full = ring_.full;
        rows_.unpack(operands[chunk % 2], chunk);
        if (ends_stage(chunk)) ptx::barrier_arrive(full + kWordsReadOffset), ring_.advance();
        if (kLoadsAhead && has_next) load((chunk + 1) % kRoundChunks);
        pin(operands[chunk % 2]);
        ptx::wgmma_begin();
        multiply(sums, operands[chunk % 2], wide);
        ptx::wgmma_commit();
        ptx::wgmma_wait<1>();
        pin(operands[1 - chunk % 2]);
        if (chunk % kStageChunks == 0) release_(finishing);
        if (ends_stage(chunk)) finishing = full;
        if (!kLoadsAhead && has_next) load((chunk + 1) % kRoundChunks);
      }
    } while (++round < rounds_);
    meanwhile();
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
    release_(finishing);
  }

  // A runner unpacks a whole round before its turn comes. Returns whether it had the last.
  QK_DEVICE bool run_in_relay(Sums& sums, int runner, uint32_t turns, float4* baton) {
    static_assert(kStageChunks == kRoundChunks);
    baton += threadIdx.x % kWarpgroupSize;
    for (int i = 0; i < runner; ++i) ring_.advance();
#pragma unroll 1
    for (int round = runner; round < rounds_; round += kRunners) {
      ChunkOperands operands[kRoundChunks] = {};
#pragma unroll
      for (int chunk = 0; chunk < kRoundChunks; ++chunk) {
        load(chunk);
        rows_.unpack(operands[chunk], chunk);
        pin(operands[chunk]);
      }
      const uint32_t wide = tokens(round, 0);
      ptx::barrier_arrive(ring_.full + kWordsReadOffset);
      if (round > 0) {
        // For each runner that has had the baton since, as racecheck follows no chain of barriers.
        for (int past = max(round - kRunners + 1, 0); past < round; ++past) {
          ptx::barrier_wait(turns + past % kRunners * kBarrierBytes, past / kRunners % 2);
        }
        for_each_vector(sums, baton, [](float4& own, float4& handed) { own = handed; });
      }
      ptx::pin(sums);
      ptx::wgmma_begin();
#pragma unroll
      for (int chunk = 0; chunk < kRoundChunks; ++chunk)
        multiply(sums, operands[chunk], wide + chunk * wide_size_);
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      ptx::pin(sums);
      if (round + 1 < rounds_) {
        for_each_vector(sums, baton, [](float4& own, float4& handed) { handed = own; });
        ptx::barrier_arrive(turns + runner * kBarrierBytes);
      }
      release_(ring_.full);
      for (int i = 0; i < kRunners; ++i) ring_.advance();
    }
    return (rounds_ - 1) % kRunners == runner;
  }

 private:
  static constexpr int kRoundChunks = kPackedRound / kChunk;
  static constexpr int kStageChunks = PackedStage(K::kWidth, K::Format::kBits).chunks;

  static QK_DEVICE bool ends_stage(int chunk) { return (chunk + 1) % kStageChunks == 0; }

  static QK_DEVICE void pin(ChunkOperands& operands) {
    for (auto& step : operands) ptx::pin(step);
  }

  template <class F>
  static QK_DEVICE void for_each_vector(Sums& sums, float4* baton, F f) {
#pragma unroll
    for (int i = 0; i < K::kWidth / 8; ++i) {
      float* own = sums + 4 * i;
      float4 vector{own[0], own[1], own[2], own[3]};
      f(vector, baton[i * kWarpgroupSize]);
      own[0] = vector.x, own[1] = vector.y, own[2] = vector.z, own[3] = vector.w;
    }
  }

  static QK_DEVICE void multiply(Sums& sums, const ChunkOperands& operands, uint32_t wide) {
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
      ptx::wgmma<typename K::T, false>(sums, operands[step], wide + step * kStepSize, 1);
    }
  }

  QK_DEVICE void load(int chunk) {
    if (chunk % kStageChunks == 0) ptx::barrier_wait(ring_.full, ring_.parity);
    rows_.load(ring_.data, chunk);
  }

  // Of the ring's present stage.
  QK_DEVICE uint32_t tokens(int round, int chunk) const {
    const uint32_t first =
        normalized_ ? normalized_ + round * kRoundChunks * wide_size_ : ring_.data + codes_size_;
    return warp_uniform(first + chunk % kStageChunks * wide_size_);
  }

  PackedRows<K, kHalves> rows_;
  Ring& ring_;
  const Releaser& release_;
  const int rounds_;
  const uint32_t wide_size_, codes_size_, normalized_;
};

// Returns whether this warpgroup has sums to store.
template <class K, class Meanwhile>
QK_DEVICE bool multiply_packed(const Params& params, char* shared, Ring& ring,
                               const Releaser& release, int warpgroup, float (&sums)[K::kWidth / 2],
                               Meanwhile meanwhile) {
  const Plan& plan = params.plan;
  const uint32_t base = ptx::shared_address(shared);
  if constexpr (K::kMayRelay) {
    if (plan.has_relay) {
      meanwhile();
      const uint32_t turns = base + kTurnsOffset;
      float4* baton = reinterpret_cast<float4*>(shared + kStagesOffset + plan.baton_offset);
      return !K::kGated && plan.group_rows <= kPackedRowsApart
                 ? PackedChain<K, 1>(params, base, ring, release, 0)
                       .run_in_relay(sums, warpgroup, turns, baton)
                 : PackedChain<K, 2>(params, base, ring, release, 0)
                       .run_in_relay(sums, warpgroup, turns, baton);
    }
  }
  PackedChain<K, 2>(params, base, ring, release, warpgroup).run(sums, meanwhile);
  return true;
}

}  // namespace qk::sm90
