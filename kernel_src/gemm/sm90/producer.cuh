// The warps that fill the stages of Hopper's GEMM, one for each operand.
#pragma once

#include "gemm/sm90/schedule.cuh"

namespace qk::sm90 {

// With kShared, other blocks of the cluster need the same rows, and all take turns to load a stage.
template <Form kForm, class Schedule, bool kWeights, bool kShared>
QK_DEVICE void produce(const Params& params, uint32_t base) {
  constexpr bool kTall = kWeights != is_flipped(kForm);
  constexpr int kMatrices = kWeights && is_gated(kForm) ? 2 : 1;
  const Plan& plan = params.plan;
  Schedule schedule(params);
  Tile tile = schedule.tile();
  const auto map = [&](int matrix) -> const CUtensorMap& {
    return kWeights ? params.operands[1 + (is_gated(kForm) ? matrix : tile.weights.projection)]
                    : params.operands[0];
  };
  // Along K, a tensor map counts either whole chunks or values: see tensor_map.
  const int chunks_step = warp_uniform(plan.chunks_per_stage > 1 ? plan.chunks_per_stage : 0);
  const int values_step = warp_uniform(plan.chunks_per_stage > 1 ? 0 : kChunk);
  if (kWeights && tile.first_token == 0 && ptx::elect_one()) {
#pragma unroll 1
    for (int step = 0; step < plan.prefetch_steps; ++step) {
      const ptx::Corner at{step * values_step, tile.weights.first_row, step * chunks_step};
      for (int matrix = 0; matrix < kMatrices; ++matrix) ptx::tma_prefetch_to_l2(map(matrix), at);
    }
  }

  const int offset = kTall ? 0 : (kForm == Form::kGated ? 2 : 1) * plan.tall_bytes;
  Ring ring(base, plan.stages, base + kStagesOffset + offset, plan.stage_bytes);
  const int bytes = warp_uniform(kTall ? plan.tall_bytes : plan.wide_bytes);
  const int steps = warp_uniform(plan.steps);
  const Place place(plan);
  const int sharers = warp_uniform(kWeights ? plan.tokens.cluster : plan.weights.cluster);
  // At most two blocks share weights.
  const int ranks = warp_uniform(kWeights ? (1 | 1 << plan.weights.cluster) << place.weights
                                          : ((1 << sharers) - 1) << place.tokens * sharers);
  int turns_to_wait = kWeights ? place.tokens : place.weights;
  const uint64_t policy = ptx::l2_policy(kWeights && plan.weights_read_once);
  ptx::wait_for_cluster();
  if (!ptx::elect_one()) return;
  ptx::wait_for_previous_kernel();

  while (true) {
    const bool more = schedule.advance();
    ptx::Corner at{0, kWeights ? tile.weights.first_row : tile.first_token, 0};
#pragma unroll 1
    for (int left = steps; left > 0; --left) {
      // Any sooner, and the next kernel's blocks would crowd onto the few idle multiprocessors.
      if (kWeights && !more && left == 1) ptx::allow_next_kernel();
      ptx::barrier_wait(ring.full + kEmptyOffset, ring.parity ^ 1);
      ptx::barrier_arrive_expecting(ring.full, kMatrices * bytes);
#pragma unroll
      for (int matrix = 0; matrix < kMatrices; ++matrix) {
        const uint32_t target = ring.data + matrix * bytes;
        if constexpr (!kShared) {
          ptx::tma_load(target, map(matrix), at, ring.full, policy);
        } else if (turns_to_wait == 0) {
          ptx::tma_multicast(target, map(matrix), at, ring.full, policy, ranks);
        }
      }
      turns_to_wait = (turns_to_wait == 0 ? sharers : turns_to_wait) - 1;
      at.x += values_step, at.z += chunks_step;
      ring.advance();
    }
    if (!more) break;
    tile = schedule.tile();
    // The consumers are still a ring of stages and a store away from needing it.
    if (!kWeights && plan.prefetches_residual) {
      ptx::tma_prefetch_to_l2(params.residual, {tile.weights.first_column, tile.first_token, 0});
    }
  }
  if constexpr (!kWeights) {
    // The last store is about to need these.
    if (plan.slots > 0) {
      ptx::prefetch_tensor_map(params.piece);
      ptx::prefetch_tensor_map(params.short_piece);
    }
    // The block must stay for as long as another can signal its barriers.
#pragma unroll 1
    for (int left = plan.cluster > 1 ? plan.stages : 0; left > 0; --left, ring.advance()) {
      ptx::barrier_wait(ring.full + kEmptyOffset, ring.parity ^ 1);
    }
  }
}

template <Form kForm, class Schedule, bool kWeights>
QK_DEVICE void produce(const Params& params, uint32_t base) {
  const int sharers = kWeights ? params.plan.tokens.cluster : params.plan.weights.cluster;
  sharers > 1 ? produce<kForm, Schedule, kWeights, true>(params, base)
              : produce<kForm, Schedule, kWeights, false>(params, base);
}

}  // namespace qk::sm90
