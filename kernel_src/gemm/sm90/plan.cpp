// Completes a tiling: lays out shared memory, and orders the tiles.
#include "gemm/sm90/plan.h"

#include <algorithm>

namespace qk::sm90 {
namespace {

bool has_aligned_rows(const Matrix& matrix, int columns) {
  return is_vector_aligned(matrix.data) && matrix.stride % kGemmAlignment == 0 &&
         columns % kGemmAlignment == 0 && matrix.stride >= columns;
}

// Whether results can leave through the copy engine, which needs aligned rows and whole tiles.
bool can_stage(const Plan& plan, const GemmArgs& args) {
  for (int p = 0; p + 1 < args.projections() && args.b[p + 1].rows > 0; ++p) {
    if (args.b[p].rows < plan.weights.rows || args.b[p].rows % kGemmAlignment != 0) return false;
  }
  return plan.width > kWidestNarrow && !args.fp32_out && has_aligned_rows(args.out, args.n);
}

void add_stages(Plan& plan, const GemmArgs& args, const Gpu& gpu) {
  // A stage costs a fixed time to turn over, and a large one is long in arriving.
  constexpr int kMostChunks = 8;
  const int stage_bytes = (plan.width <= kWidestNarrow ? 48 : 32) << 10;
  const int chunks = ceil_div(args.k, kChunk);
  const int chunk_bytes = (plan.matrices() * plan.weights.rows + plan.tokens.rows) * kChunkBytes;
  const bool needs_single = args.k % kChunk != 0 || plan.form == Form::kGatedFlipped;
  plan.chunks_per_stage = needs_single ? 1 : std::clamp(stage_bytes / chunk_bytes, 1, kMostChunks);
  while (chunks % plan.chunks_per_stage != 0) --plan.chunks_per_stage;
  plan.steps = chunks / plan.chunks_per_stage;

  const int row_bytes = plan.chunks_per_stage * kChunkBytes;
  plan.tall_bytes = plan.warpgroups * plan.group_rows * row_bytes;
  plan.wide_bytes = plan.wide_rows * row_bytes;
  plan.stage_bytes = round_up(plan.chunks_per_stage * chunk_bytes, kSwizzleAlignment);
  plan.slot_bytes = round_up(plan.group_rows, 8) * kPieceRows * 2;

  // Stages matter more than slots, which get the room that is left.
  const int pieces = can_stage(plan, args) ? ceil_div(plan.wide_rows, kPieceRows) : 0;
  const int slot_bytes = plan.warpgroups * plan.slot_bytes;
  const bool has_own_slots = pieces > 0 && (plan.waves() > 1 || args.groups);
  // wgmma reads whole operands, even past the end of the last stage.
  const int overread =
      kChunkBytes * (std::max(plan.width, kWgmmaRows - plan.group_rows) - plan.wide_rows);
  const int kept = std::max(overread, has_own_slots ? slot_bytes : 0);
  const int room = gpu.shared_bytes_per_block - kSwizzleAlignment;
  const int useful = int(std::clamp<int64_t>(plan.waves() * plan.steps, 2, kMaxStages));
  plan.stages = std::min(useful, (room - kept) / plan.stage_bytes);
  const int ring = plan.stages * plan.stage_bytes;
  plan.slots_offset = has_own_slots ? ring : 0;
  plan.slots = std::min(pieces, (room - plan.slots_offset) / slot_bytes);
  plan.shared_bytes =
      kSwizzleAlignment + std::max(ring + overread, plan.slots_offset + plan.slots * slot_bytes);
}

}  // namespace

Plan make_plan(const GemmArgs& args, const Gpu& gpu) {
  constexpr int kBandTokens = 2048;         // about as many as one wave has rows of the weights
  constexpr int kPrefetchBytes = 48 << 10;  // of a block: what memory delivers between two kernels
  Plan plan = choose_tiling(args, gpu);
  add_stages(plan, args, gpu);
  const int band_tokens = args.groups ? kLargestGroups : kBandTokens;
  const int band =
      std::clamp(band_tokens / (plan.tokens.rows * plan.tokens.cluster), 1, plan.tokens.count);
  plan.band = Divisor(band);
  plan.last_band = Divisor((plan.tokens.count - 1) % band + 1);
  plan.band_tiles = Divisor(band * plan.weights.count);
  plan.weight_rows = Divisor(plan.weights.rows);
  plan.weights_read_once = plan.tokens.count == band;
  const int step_bytes = plan.chunks_per_stage * plan.matrices() * plan.weights.rows * kChunkBytes;
  plan.prefetch_steps = std::clamp(kPrefetchBytes / step_bytes, 1, plan.steps);
  plan.prefetches_residual =
      args.residual.data && has_aligned_rows(args.residual, args.n) && plan.waves() > 1;
  return plan;
}

}  // namespace qk::sm90
