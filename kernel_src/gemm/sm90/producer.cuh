// The warps that fill the stages of Hopper's GEMM, one for each operand, and one for any words.
#pragma once

#include "gemm/sm90/schedule.cuh"

namespace qk::sm90 {

// For one thread of the block.
QK_DEVICE void wait_and_tell_pacer(uint32_t base) {
  ptx::wait_for_previous_kernel();
  ptx::barrier_arrive(base + kStartOffset);
}

// Loads that left together would queue for microseconds, and so would each access of the kernel
// that still runs. Until that one ends, they leave no faster than memory delivers them. Packed
// weights for few tokens go on so, because unpacking cannot make up for a first stage that came
// late.
template <class K>
class Pacer {
 public:
  QK_DEVICE Pacer(const Plan& plan, uint32_t base)
      : start_(base + kStartOffset),
        keeps_pace_(K::kPacked && plan.keeps_pace),
        cycles_(plan.pace_cycles) {}

  QK_DEVICE void wait_for_next_stage() {
    if (cycles_ == 0) return;
    // It is never due more than `cycles_` ahead, whatever the clock does when a block is suspended.
    while (due_ - uint32_t(clock()) <= cycles_ && !is_over()) __nanosleep(20);
    due_ += cycles_;
    if (is_over()) cycles_ = 0;
  }

 private:
  QK_DEVICE bool is_over() const { return !keeps_pace_ && ptx::barrier_is_open(start_, 0); }

  const uint32_t start_;
  const bool keeps_pace_;
  uint32_t cycles_, due_ = clock();
};

// How an operand's tensor map takes it from one stage to the next along K. It counts either whole
// lines or values: see tensor_map.
template <class K, bool kWeights>
QK_DEVICE ptx::Corner step_along_k(const Plan& plan) {
  if (kWeights && K::kPacked) return {0, 0, PackedStage(K::kWidth, K::Format::kBits).lines};
  const int lines = warp_uniform(plan.chunks_per_stage > 1 ? plan.chunks_per_stage : 0);
  return {warp_uniform(lines > 0 ? 0 : kChunk), 0, lines};
}

template <class K>
QK_DEVICE const CUtensorMap& weights_map(const Params& params, const Tile& tile, int matrix) {
  return params.operands[1 + (K::kGated ? matrix : tile.weights.projection)];
}

// Brings the start of a block's first weights to L2. That needs no barrier, and no wait.
template <class K>
QK_DEVICE void prefetch_weights(const Params& params, const Tile& tile) {
  const ptx::Corner step = step_along_k<K, true>(params.plan);
  if (tile.group.first_in_a != 0 || !ptx::elect_one()) return;
#pragma unroll 1
  for (int i = 0; i < params.plan.prefetch_steps; ++i) {
    for (int matrix = 0; matrix < 1 + K::kGated; ++matrix) {
      ptx::tma_prefetch_to_l2(weights_map<K>(params, tile, matrix),
                              {i * step.x, tile.weights.first_row, i * step.z});
    }
  }
}

// With kShared, other blocks of the cluster need the same rows, and all take turns to load a stage.
template <class K, bool kWeights, bool kShared>
QK_DEVICE void produce(const Params& params, uint32_t base, Tile tile) {
  constexpr bool kTall = kWeights != K::kFlipped;
  constexpr int kMatrices = kWeights && K::kGated ? 2 : 1;
  const Plan& plan = params.plan;
  Schedule<K::kGrouping> schedule(params);
  const auto map = [&](int matrix) -> const CUtensorMap& {
    return kWeights ? weights_map<K>(params, tile, matrix) : params.operands[0];
  };
  const ptx::Corner step = step_along_k<K, kWeights>(plan);
  const int offset = kTall ? 0 : (K::kForm == Form::kGated ? 2 : 1) * plan.tall_bytes;
  Ring ring(base, plan.stages, base + kStagesOffset + offset, plan.stage_bytes);
  const int bytes = warp_uniform(kTall ? plan.tall_bytes : plan.wide_bytes);
  const int steps = warp_uniform(plan.steps), last_steps = warp_uniform(plan.last_steps);
  const Place place(plan);
  const int sharers = warp_uniform(kWeights ? plan.tokens.cluster : plan.weights.cluster);
  // The blocks that share weights are a whole cluster, or a column of a square one.
  const int run = (1 << sharers) - 1, column = plan.weights.cluster == 1 ? run : 0b101;
  const int ranks =
      warp_uniform(kWeights ? column << place.weights : run << place.tokens * sharers);
  int turns_to_wait = kWeights ? place.tokens : place.weights;
  const uint64_t policy = ptx::l2_policy(kWeights && plan.evicts_weights);
  ptx::wait_for_cluster();
  if (!ptx::elect_one()) return;
  if (!kWeights) wait_and_tell_pacer(base);
  if (kWeights && !plan.loads_weights_early) ptx::wait_for_previous_kernel();
  Pacer<K> pacer(plan, base);

  while (true) {
    const bool more = schedule.advance();
    const int weight_row = tile.group.expert * params.expert_rows + tile.weights.first_row;
    ptx::Corner at{0, kWeights ? weight_row : tile.group.first_in_a, 0};
#pragma unroll 1
    for (int left = steps; left > 0; --left) {
      if (kWeights && !more && left == last_steps) ptx::allow_next_kernel();
      if (kWeights) pacer.wait_for_next_stage();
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
      at.x += step.x, at.z += step.z;
      ring.advance();
    }
    if (!more) break;
    tile = schedule.tile();
    // The consumers are still a ring of stages and a store away from needing it.
    if (!kWeights && plan.prefetches_residual) {
      ptx::tma_prefetch_to_l2(params.residual,
                              {tile.weights.first_column, tile.group.first_in_out, 0});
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

template <class K, bool kWeights>
QK_DEVICE void produce(const Params& params, uint32_t base, const Tile& first) {
  const int sharers = kWeights ? params.plan.tokens.cluster : params.plan.weights.cluster;
  sharers > 1 ? produce<K, kWeights, true>(params, base, first)
              : produce<K, kWeights, false>(params, base, first);
}

// The words of packed weights, a lane to a row. Their rows are too short for the copy engine.
template <class K>
QK_DEVICE void produce_words(const Params& params, uint32_t base, Tile tile) {
  constexpr PackedStage kStage(K::kWidth, K::Format::kBits);
  constexpr int kTurns = K::kMostWarpgroups * kWgmmaRows / kWarpSize, kRowBytes = kStage.words * 4;
  const Plan& plan = params.plan;
  const GemmArgs& args = params.args;
  Schedule<K::kGrouping> schedule(params);
  Ring ring(base, plan.stages, base + kStagesOffset + plan.words_offset, plan.stage_bytes);
  const int turns = warp_uniform(ceil_div((1 + K::kGated) * plan.weights.rows, kWarpSize));
  const int block_shift = warp_uniform(args.block_shift);
  ptx::wait_for_cluster();
  while (true) {
    // These instructions delay a warp that multiplies, so the rows are found once for a tile.
    const auto [weights, group] = tile;
    const Scales first = args.scales_of(group.expert, K::kGated ? 0 : weights.projection);
    const Scales up = args.scales_of(group.expert, 1);
    const uint32_t* rows[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns && turn < turns; ++turn) {
      const int index = turn * kWarpSize + lane_index();
      const bool is_up = K::kGated && index >= plan.weights.rows;
      const int row = index - is_up * plan.weights.rows;
      const uint32_t* words =
          (is_up ? up : first).of_row<typename K::Format>(weights.first_row + row);
      rows[turn] = row < min(plan.weights.rows, weights.rows) ? words : nullptr;
      if (rows[turn] && plan.prefetch_steps > 0) ptx::prefetch_to_l2(words);
    }
    if (!plan.loads_weights_early) ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (int column = 0; column < args.k; column += kStage.chunks * kChunk, ring.advance()) {
      ptx::barrier_wait(ring.full + kWordsReadOffset, ring.parity ^ 1);
#pragma unroll
      for (int turn = 0; turn < kTurns && turn < turns; ++turn) {
        const uint32_t target = ring.data + lane_index() * kRowBytes;
#pragma unroll
        for (int i = 0; i < kStage.words; ++i) {
          const unsigned block = unsigned(column + (i << kPackedBlockShift)) >> block_shift;
          const int offset = turn * kWarpSize * kRowBytes + i * 4;
          if (rows[turn]) ptx::copy_word_async(target + offset, rows[turn] + block, true);
        }
      }
      ptx::barrier_arrive_after_copies(ring.full);
    }
    if (!schedule.advance()) break;
    tile = schedule.tile();
  }
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

}  // namespace qk::sm90
