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
  return plan.width > kWidestNarrow && !plan.has_relay && !args.fp32_out &&
         has_aligned_rows(args.out, args.n);
}

// Whether the tokens are so few that memory and unpacking are close in setting the pace.
bool unpacks_for_few(const Plan& plan, const GemmArgs& args) {
  return plan.is_packed() && plan.width <= kWidestRelay && (args.groups || args.m <= plan.width);
}

int choose_chunks_per_stage(const Plan& plan, const GemmArgs& args, int chunk_bytes) {
  if (plan.is_packed()) return PackedStage(plan.width, plan.weight_bits).chunks;
  if (args.k % kChunk != 0 || plan.form == Form::kGatedFlipped) return 1;
  constexpr int kMostChunks = 8;
  int chunks = std::clamp(plan.stage_limit() / chunk_bytes, 1, kMostChunks);
  while (args.k / kChunk % chunks != 0) --chunks;
  return chunks;
}

void size_stages(Plan& plan, const GemmArgs& args) {
  const int token_rows = args.norm.weight ? 0 : plan.tokens.rows;
  const int chunk_bytes = plan.weight_chunk_bytes() + token_rows * kChunkBytes;
  const int chunks = plan.chunks_per_stage = choose_chunks_per_stage(plan, args, chunk_bytes);
  plan.steps = ceil_div(args.k, kChunk) / chunks;
  const int weight_bytes = chunks * plan.weight_chunk_bytes() / plan.matrices();
  const int token_bytes = chunks * token_rows * kChunkBytes;
  plan.tall_bytes = is_flipped(plan.form) ? token_bytes : weight_bytes;
  plan.wide_bytes = is_flipped(plan.form) ? weight_bytes : token_bytes;
  plan.words_offset = chunks * chunk_bytes;
  const int words = plan.is_packed() ? PackedStage(plan.width, plan.weight_bits).words : 0;
  const int word_bytes = words * plan.matrices() * plan.weights.rows * sizeof(uint32_t);
  plan.stage_bytes = round_up(plan.words_offset + word_bytes, kSwizzleAlignment);
}

void lay_out_shared_memory(Plan& plan, const GemmArgs& args, const Gpu& gpu) {
  plan.slot_bytes = round_up(plan.group_rows, 8) * kPieceRows * 2;
  // Stages matter more than slots, which get the room that is left.
  const int pieces = can_stage(plan, args) ? ceil_div(plan.wide_rows, kPieceRows) : 0;
  const int slot_bytes = plan.warpgroups * plan.slot_bytes;
  const bool has_own_slots = pieces > 0 && (plan.waves() > 1 || args.groups);
  // wgmma reads whole operands, even past the end of the last stage.
  const int overread = kChunkBytes * (std::max(plan.width, kWgmmaRows - plan.group_rows) -
                                      (args.norm.weight ? 0 : plan.wide_rows));
  const int normalized = args.norm.weight ? args.m * args.k * 2 : 0;
  const int baton = plan.has_relay ? kWgmmaRows * plan.width * sizeof(float) : 0;
  const int after_ring = normalized + baton + overread;
  const int kept = std::max(after_ring, has_own_slots ? slot_bytes : 0);
  const int room = gpu.shared_bytes_per_block - kSwizzleAlignment;
  const int useful = int(std::clamp<int64_t>(plan.waves() * plan.steps, 2, kMaxStages));
  plan.stages = std::min(useful, (room - kept) / plan.stage_bytes);
  if (unpacks_for_few(plan, args) && !plan.has_relay) {
    // More bytes under way would only make the block wait longer for its instructions.
    constexpr int kLeastStages = 4, kEnoughBytes = 100 << 10;
    plan.stages = std::min(plan.stages, std::max(kLeastStages, kEnoughBytes / plan.stage_bytes));
  }
  const int ring = plan.normalized_offset = plan.stages * plan.stage_bytes;
  plan.baton_offset = ring + normalized;
  plan.slots_offset = has_own_slots ? ring : 0;
  plan.slots = std::min(pieces, (room - plan.slots_offset) / slot_bytes);
  plan.shared_bytes =
      kSwizzleAlignment + std::max(ring + after_ring, plan.slots_offset + plan.slots * slot_bytes);
  // Two blocks that unpack on one multiprocessor would take twice as long while another is idle.
  if (plan.is_packed()) plan.shared_bytes = std::max(plan.shared_bytes, gpu.unshared_bytes());
}

void order_tiles(Plan& plan, const GemmArgs& args) {
  constexpr int kBandTokens = 2048;  // about as many as one wave has rows of the weights
  const int tokens = plan.tokens.rows * plan.tokens.cluster;
  const int wave = ceil_div(plan.clusters, plan.weights.count);
  const int band = args.groups ? 1 : std::clamp(kBandTokens / tokens, wave, plan.tokens.count);
  plan.band = Divisor(band);
  plan.last_band = Divisor((plan.tokens.count - 1) % band + 1);
  plan.band_tiles = Divisor(band * plan.weights.count);
  // Neighbouring clusters run on different groups of multiprocessors, where L2 cannot merge their
  // reads of the same weights.
  plan.is_transposed = plan.tokens.cluster > 1 && plan.waves() == 1;
  if (plan.is_transposed) plan.band = Divisor(plan.weights.count);

  // Weights that leave L2 first leave room for the results. If those do not fit anyway, that only
  // slows the reads.
  constexpr int64_t kHalfOfL2 = 25 << 20;
  const bool fits = int64_t(args.m) * args.n * (args.fp32_out ? 4 : 2) < kHalfOfL2;
  plan.evicts_weights =
      args.groups ? args.groups.most_tokens < kLargestGroups : plan.tokens.count == band && fits;
}

}  // namespace

Plan make_plan(const GemmArgs& args, const Gpu& gpu) {
  Plan plan = choose_tiling(args, gpu);
  size_stages(plan, args);
  lay_out_shared_memory(plan, args, gpu);
  order_tiles(plan, args);
  plan.weight_rows = Divisor(plan.weights.rows);
  plan.loads_weights_early = args.has_settled_weights;
  const int step_bytes = plan.chunks_per_stage * plan.weight_chunk_bytes();
  const double step_cycles = double(step_bytes) * plan.blocks() / gpu.memory_bytes_per_cycle;
  plan.keeps_pace = unpacks_for_few(plan, args);
  if (plan.keeps_pace) {
    plan.pace_cycles = int(step_cycles * 0.9);  // to make up for the start
  } else if (plan.loads_weights_early) {
    plan.pace_cycles = int(step_cycles);
  }
  if (!plan.loads_weights_early && !args.groups) {
    // Of a block: what memory delivers between two kernels.
    const int bytes = (plan.keeps_pace ? 24 : 64) << 10;
    plan.prefetch_steps = std::clamp(bytes / step_bytes, 1, plan.steps);
  }
  // If the next kernel starts too soon, its blocks crowd onto the few idle multiprocessors. In a
  // step, where blocks fill theirs, it pays to prepare that launch a ring of stages ahead.
  const bool is_alone = plan.shared_bytes > gpu.shared_bytes_per_block * 3 / 4;
  const bool is_early = (args.has_settled_weights || args.groups) && is_alone;
  plan.last_steps = is_early ? std::min(plan.steps, plan.stages) : 1;
  plan.prefetches_residual =
      args.residual.data && has_aligned_rows(args.residual, args.n) && plan.waves() > 1;
  return plan;
}

}  // namespace qk::sm90
