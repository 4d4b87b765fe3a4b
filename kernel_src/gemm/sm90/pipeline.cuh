// What the threads of Hopper's GEMM agree on: their parameters, and the ring of stages.
#pragma once

#include "common/ptx/grid.cuh"
#include "common/ptx/tma.cuh"
#include "common/ptx/wgmma.cuh"
#include "common/warp.cuh"
#include "gemm/sm90/plan.h"

namespace qk::sm90 {

struct Params {
  CUtensorMap operands[1 + kMaxWeights];  // `a`, then each of `b`
  CUtensorMap piece, short_piece;         // of `out`
  GemmArgs args;
  Plan plan;
  CUtensorMap residual;
  int expert_rows;  // from one expert to the next, in a grouped product
};

constexpr int kWarpgroupWarps = 4, kWarpgroupSize = kWarpgroupWarps * kWarpSize;

// Shared memory holds the barriers, the stages, then the slots for results. A stage is `full` once
// its copies have landed, and `empty` once every warp of the cluster has read it.
constexpr int kBarrierBytes = 16, kEmptyOffset = 8;
// Threads load a stage's words, and hand on a relay's sums, by themselves. Each arrives at barriers
// for those, since racecheck does not let one lane speak for its warp.
constexpr int kWordsReadOffset = kMaxStages * kBarrierBytes;  // from a stage's `full`
constexpr int kTurnsOffset = 2 * kWordsReadOffset;            // one for each runner
// This one opens when the kernel before has ended.
constexpr int kStartOffset = kTurnsOffset + kWarpgroupWarps * kBarrierBytes;
constexpr int kBarriersEnd = kStartOffset + kBarrierBytes, kStagesOffset = kSwizzleAlignment;
static_assert(kBarriersEnd <= kStagesOffset);

// What a kernel is compiled for.
enum class Grouping { kNever, kAlways, kMaybe };

template <class Element, class Weights, int width, Form form, Grouping grouping>
struct Kind {
  using T = Element;
  using Format = Weights;
  static constexpr int kWidth = width;
  static constexpr Form kForm = form;
  static constexpr Grouping kGrouping = grouping;
  static constexpr bool kGated = is_gated(form), kFlipped = is_flipped(form);
  static constexpr bool kPacked = Format::kBits < Plain::kBits;
  static constexpr bool kMayRelay =
      kPacked && width <= kWidestRelay && grouping != Grouping::kAlways;
  static constexpr bool kMayNormalize = width == kNarrowest;
  // A warp each for the weights, the tokens and any words. Wide tiles of packed weights need the
  // registers of these, which only a whole warpgroup can give up.
  static constexpr bool kMovesRegisters = kPacked && width >= 128;
  static constexpr int kProducers = kMovesRegisters ? kWarpgroupWarps : 2 + kPacked;
  static constexpr int kMostWarpgroups = max_warpgroups(width, form, kPacked);
  static constexpr int kMostThreads = kMostWarpgroups * kWarpgroupSize + kProducers * kWarpSize;

  static QK_DEVICE bool normalizes(const Params& params) {
    return kMayNormalize && params.args.norm.weight;
  }
};

// The first warpgroup's warps share this work, because each does one thing at a time.
template <class K>
QK_DEVICE void set_up(const Params& params, uint32_t base, int warp) {
  static_assert(1 + kMaxWeights == kWarpgroupWarps);
  ptx::prefetch_tensor_map(params.operands[warp]);
  const int writers = (K::normalizes(params) ? 1 : 2) + K::kPacked * kWarpSize;
  const int readers = params.plan.cluster * params.plan.warpgroups * kWarpgroupWarps;
#pragma unroll
  for (int first = 0; first < kMaxStages; first += kWarpgroupWarps) {
    const uint32_t full = base + (first + warp) * kBarrierBytes;
    ptx::barrier_init(full, writers);
    ptx::barrier_init(full + kEmptyOffset, readers);
    if (K::kPacked)
      ptx::barrier_init(full + kWordsReadOffset, params.plan.warpgroups * kWarpgroupSize);
  }
  if (K::kMayRelay) ptx::barrier_init(base + kTurnsOffset + warp * kBarrierBytes, kWarpgroupSize);
  if (warp == 0) ptx::barrier_init(base + kStartOffset, 1);
  ptx::publish_barrier_init();
}

// A position in the ring of stages. The loops that turn it are bound by the latency of their scalar
// instructions, so it keeps all it needs in registers.
class Ring {
 public:
  // `data` counts from first_data, in steps of stage_size.
  QK_DEVICE Ring(uint32_t base, int stages, uint32_t first_data, int stage_size)
      : first_full_(warp_uniform(base)),
        end_full_(warp_uniform(base + stages * kBarrierBytes)),
        first_data_(warp_uniform(first_data)),
        stage_size_(warp_uniform(stage_size)),
        full(first_full_),
        data(first_data_) {}

  QK_DEVICE void advance() {
    full += kBarrierBytes, data += stage_size_;
    if (full == end_full_) full = first_full_, data = first_data_, parity ^= 1;
  }

 private:
  const uint32_t first_full_, end_full_, first_data_, stage_size_;

 public:
  uint32_t full, data;
  int parity = 0;
};

// Tells the cluster's blocks that this warp is done with a stage. Lane r tells block r.
class Releaser {
 public:
  QK_DEVICE Releaser(uint32_t base, int cluster)
      : tells_(lane_index() < cluster),
        to_empty_(ptx::address_in_block(base, tells_ ? lane_index() : 0) - base + kEmptyOffset) {}

  // Takes the stage's `full` barrier, or 0 for no stage.
  QK_DEVICE void operator()(uint32_t full) const {
    ptx::barrier_arrive_if(full != 0 && tells_, full + to_empty_);
  }

 private:
  const bool tells_;
  const uint32_t to_empty_;
};

// A chunk is this many steps of wgmma. Sizes are in the units that name its operands.
constexpr int kChunkSteps = kChunk / 16;
constexpr int kRowSize = kChunkBytes / ptx::kOperandUnit, kStepSize = kRowSize / kChunkSteps;

QK_DEVICE uint32_t normalized_tokens(const Plan& plan, uint32_t base) {
  return ptx::wgmma_operand(base + kStagesOffset + plan.normalized_offset);
}

}  // namespace qk::sm90
