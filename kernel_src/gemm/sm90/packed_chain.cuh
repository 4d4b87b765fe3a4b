// A tile's chain of wgmmas over packed weights, by one warpgroup or by a relay of them.
#pragma once

#include "gemm/sm90/packed_warp.cuh"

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

  // A runner unpacks a whole round before its turn comes. All wait for what it does from then until
  // it hands on, so that has no branch and works out no address. Returns whether it had the last.
  QK_DEVICE bool run_in_relay(Sums& sums, int runner, uint32_t turns, uint32_t baton) {
    static_assert(kStageChunks == kRoundChunks);
    baton = held(baton + threadIdx.x % kWarpgroupSize * kVectorBytes);
    const uint32_t own_turn = held(turns + runner * kBarrierBytes);
    // It waits for each of the others, as racecheck follows no chain of barriers.
    uint32_t others[kRunners - 1];
    int parities[kRunners - 1];
#pragma unroll
    for (int i = 0; i < kRunners - 1; ++i) {
      others[i] = held(turns + (runner + 1 + i) % kRunners * kBarrierBytes);
      parities[i] = held(runner + 1 + i < kRunners);
    }
    if (runner == 0) hand_on(sums, baton);
    for (int i = 0; i < runner; ++i) ring_.advance();
#pragma unroll 1
    for (int round = runner; round < rounds_; round += kRunners) {
      ChunkOperands operands[kRoundChunks];
#pragma unroll
      for (int chunk = 0; chunk < kRoundChunks; ++chunk) {
        load(chunk);
        rows_.unpack(operands[chunk], chunk);
        pin(operands[chunk]);
      }
      const uint32_t wide = tokens(round, 0);
      ptx::barrier_arrive(ring_.full + kWordsReadOffset);
#pragma unroll
      for (int i = 0; i < kRunners - 1; ++i) {
        ptx::barrier_wait(others[i], parities[i]);
        parities[i] ^= 1;
      }
      take_over(sums, baton);
      ptx::wgmma_begin();
#pragma unroll
      for (int chunk = 0; chunk < kRoundChunks; ++chunk)
        multiply(sums, operands[chunk], wide + chunk * wide_size_);
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      hand_on(sums, baton);
      ptx::barrier_arrive(own_turn);
      release_(ring_.full);
      for (int i = 0; i < kRunners; ++i) ring_.advance();
    }
    return (rounds_ - 1) % kRunners == runner;
  }

 private:
  static constexpr int kStageChunks = PackedStage(K::kWidth, K::Format::kBits).chunks;
  static constexpr int kBatonStep = kWarpgroupSize * sizeof(float);

  static QK_DEVICE bool ends_stage(int chunk) { return (chunk + 1) % kStageChunks == 0; }

  static QK_DEVICE void pin(ChunkOperands& operands) {
    for (auto& step : operands) ptx::pin(step);
  }

  static QK_DEVICE void hand_on(Sums& sums, uint32_t baton) {
    ptx::pin(sums);
#pragma unroll
    for (int i = 0; i < K::kWidth / 2; i += 4) {
      ptx::store_vector(baton + i * kBatonStep,
                        {__float_as_uint(sums[i]), __float_as_uint(sums[i + 1]),
                         __float_as_uint(sums[i + 2]), __float_as_uint(sums[i + 3])});
    }
  }

  static QK_DEVICE void take_over(Sums& sums, uint32_t baton) {
#pragma unroll
    for (int i = 0; i < K::kWidth / 2; i += 4) ptx::load_floats(sums + i, baton + i * kBatonStep);
    ptx::pin(sums);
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
QK_DEVICE bool multiply_packed(const Params& params, uint32_t base, Ring& ring,
                               const Releaser& release, int warpgroup, float (&sums)[K::kWidth / 2],
                               Meanwhile meanwhile) {
  const Plan& plan = params.plan;
  if constexpr (K::kMayRelay) {
    if (plan.has_relay) {
      meanwhile();
      const uint32_t turns = base + kTurnsOffset, baton = base + kStagesOffset + plan.baton_offset;
      return !K::kGated && plan.group_rows <= kPackedRowsApart
                 ? PackedChain<K, 1>(params, base, ring, release, 0)
                       .run_in_relay(sums, warpgroup, turns, baton)
                 : PackedChain<K, 2>(params, base, ring, release, 0)
                       .run_in_relay(sums, warpgroup, turns, baton);
    }
  }
  if constexpr (K::kWidth == kNarrowest) {
    meanwhile();
    PackedWarp<K>(params, base, warpgroup).run(sums, ring, release);
  } else {
    PackedChain<K, 2>(params, base, ring, release, warpgroup).run(sums, meanwhile);
  }
  return true;
}

}  // namespace qk::sm90
