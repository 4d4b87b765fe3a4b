// Chooses among all tilings by a model of their time, then lays out shared memory.
#include "gemm/sm90_plan.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

namespace qk::sm90 {
namespace {

// The model's constants are in a multiprocessor's cycles, and were fitted to timings on an H200.
constexpr double kTensorSlowdown = 1.25;     // the clock drops while the tensor cores work
constexpr double kTallOperandCycles = 21;    // to read it from shared memory, for one wgmma
constexpr double kRowWriteCycles = 0.39;     // that a copy's row keeps wgmma from shared memory
constexpr double kLoneWarpgroupCycles = 40;  // between chunks, which a second one would fill
constexpr double kTokenRowCycles = 1.1,
                 kWeightRowCycles = 2.9;  // to reach a block from L2 or memory
constexpr double kMissingRowCycles = 1.4;
constexpr double kL2BytesPerCycle = 4600;
constexpr double kSharedTokenCost = 1.33;  // all clusters want the same tokens at the same time
constexpr double kIdleCost = 0.31;  // of the memory's rate, per share of idle multiprocessors
constexpr double kTileCycles = 230, kCyclesPerColumn = 6, kClusterCycles = 840;
constexpr double kEarlyStartCycles = 1900;  // gained if the next kernel finds half the GPU free

Plan tiled(const GemmArgs& args, const Gpu& gpu, Form form, int width, int warpgroups,
           int group_rows, std::array<int, 2> cluster) {
  const bool flipped = form == Form::kFlipped;
  const int tall = warpgroups * group_rows;
  Plan plan{form, width, warpgroups, group_rows};
  plan.weights = {flipped ? width : tall, cluster[0]};
  plan.weights.count = ceil_div(count_weight_tiles(args, plan.weights.rows), cluster[0]);
  plan.tokens = {flipped ? tall : width, cluster[1]};
  plan.tokens.count = ceil_div(args.m, plan.tokens.rows * cluster[1]);
  // Tokens are shared out evenly, except where a second half would be stored over the next tile.
  if (!flipped && (staged_width(width) == width || args.m <= width)) {
    plan.tokens.rows = ceil_div(args.m, plan.tokens.count * cluster[1]);
  }
  const int64_t count = int64_t(plan.tokens.count) * plan.weights.count;
  plan.clusters = int(std::min<int64_t>(count, gpu.resident_clusters[plan.cluster()]));
  return plan;
}

double cycles(const Plan& plan, const GemmArgs& args, const Gpu& gpu) {
  const double tiles = double(plan.tokens.count) * plan.weights.count * plan.cluster();
  const double waves = std::ceil(tiles / (plan.clusters * plan.cluster()));
  const double weights = plan.matrices() * plan.weights.rows, tokens = plan.tokens.rows;
  const double missing =
      std::min(tokens, tokens * plan.tokens.count * plan.tokens.cluster - args.m);
  const bool leaves_half_free = 2 * tiles <= gpu.multiprocessors;
  const int room = gpu.resident_clusters[plan.cluster()] * plan.cluster();
  const double idle = leaves_half_free ? 0 : 1 - tiles / waves / room;

  // What each of four limits allows for one chunk of K.
  const double wgmmas = kChunk / 16 * plan.matrices() * plan.warpgroups;
  const double arithmetic = wgmmas * plan.width / 2 * kTensorSlowdown;
  const double shared_memory =
      wgmmas * (kTallOperandCycles + plan.width / 4) + kRowWriteCycles * (weights + tokens);
  const double gaps = plan.warpgroups == 1 && plan.width > kWidestNarrow ? kLoneWarpgroupCycles : 0;
  const double tensor = waves * (std::max(arithmetic, shared_memory) + gaps);
  const double block =
      waves * (kWeightRowCycles * weights + kTokenRowCycles * tokens + kMissingRowCycles * missing);
  const double l2 =
      tiles * (weights / plan.tokens.cluster + kSharedTokenCost * tokens / plan.weights.cluster) *
      kChunkBytes / kL2BytesPerCycle;
  const double memory = double(plan.matrices()) * args.n * kChunkBytes * (1 + kIdleCost * idle) /
                        gpu.memory_bytes_per_cycle;

  // A soft maximum: limits that are close do not overlap perfectly.
  double norm = 0;
  for (const double limit : {tensor, block, l2, memory}) norm += limit * limit * limit * limit;
  return ceil_div(args.k, kChunk) * std::sqrt(std::sqrt(norm)) +
         waves * (kTileCycles + kCyclesPerColumn * plan.width * plan.warpgroups) +
         (plan.cluster() > 1) * kClusterCycles - leaves_half_free * kEarlyStartCycles;
}

// Calls f on each plan of this form that is no larger than its share of the tokens needs.
template <Form kForm, class F, int... kWidths>
void for_each_plan(const GemmArgs& args, const Gpu& gpu, std::integer_sequence<int, kWidths...>,
                   F f) {
  constexpr std::array<int, 2> kClusters[] = {{1, 1}, {2, 1}, {1, 2}, {4, 1}, {2, 2}};
  int narrower = 0;
  for (const int width : {kWidths...}) {
    for (int warpgroups = 1; warpgroups <= max_warpgroups(width, kForm); ++warpgroups) {
      for (int rows = kWgmmaRows; rows >= (warpgroups == 1 ? 8 : kWgmmaRows / 2); rows -= 8) {
        for (const auto& cluster : kClusters) {
          const Plan plan = tiled(args, gpu, kForm, width, warpgroups, rows, cluster);
          const int share = ceil_div(args.m, plan.tokens.count * cluster[1]);
          const int smaller = kForm == Form::kFlipped
                                  ? std::max(warpgroups * (rows - 8), (warpgroups - 1) * kWgmmaRows)
                                  : narrower;
          const bool cluster_helps = plan.cluster() == 1 || args.m >= 16;
          if (share > smaller && cluster_helps && plan.clusters > 0) f(plan);
        }
      }
    }
    narrower = width;
  }
}

Plan best_tiling(const GemmArgs& args, const Gpu& gpu) {
  Plan best{};
  double least = INFINITY;
  const auto consider = [&](const Plan& plan) {
    const double time = cycles(plan, args, gpu);
    if (time < least) least = time, best = plan;
  };
  if (args.gated) {
    for_each_plan<Form::kGated>(args, gpu, widths<Form::kGated>(), consider);
    return best;
  }
  for_each_plan<Form::kUsual>(args, gpu, widths<Form::kUsual>(), consider);
  if (args.b[0].rows == args.n && args.m >= kWgmmaRows / 2) {
    for_each_plan<Form::kFlipped>(args, gpu, widths<Form::kFlipped>(), consider);
  }
  return best;
}

// The search takes far longer than a launch.
Plan remembered_tiling(const GemmArgs& args, const Gpu& gpu) {
  constexpr size_t kMostRemembered = 4096;
  thread_local std::map<std::array<int64_t, 7>, Plan> tilings;
  if (tilings.size() >= kMostRemembered) tilings.clear();
  const auto [entry, is_new] = tilings.try_emplace(
      {args.m, args.n, args.k, args.b[0].rows, args.b[1].rows, args.gated, gpu.index});
  if (is_new) entry->second = best_tiling(args, gpu);
  return entry->second;
}

// A store through the copy engine needs aligned rows, and is not cut short between projections.
bool can_stage(const Plan& plan, const GemmArgs& args) {
  for (int p = 0; p + 1 < args.projections(); ++p) {
    if (args.b[p].rows != args.n && args.b[p].rows % plan.group_rows != 0) return false;
  }
  return plan.width > kWidestNarrow && !args.fp32_out && is_vector_aligned(args.out.data) &&
         args.n % kGemmAlignment == 0 && args.out.stride % kGemmAlignment == 0;
}

void add_stages(Plan& plan, const GemmArgs& args, const Gpu& gpu) {
  // A stage costs a fixed time to turn over, and a large one is long in arriving.
  constexpr int kMostChunks = 8;
  const int stage_bytes = (plan.width <= kWidestNarrow ? 48 : 36) << 10;
  const int chunks = ceil_div(args.k, kChunk);
  const int chunk_bytes = (plan.matrices() * plan.weights.rows + plan.tokens.rows) * kChunkBytes;
  plan.chunks_per_stage =
      args.k % kChunk ? 1 : std::clamp(stage_bytes / chunk_bytes, 1, kMostChunks);
  while (chunks % plan.chunks_per_stage != 0) --plan.chunks_per_stage;
  plan.steps = chunks / plan.chunks_per_stage;

  // wgmma reads whole operands, even past the end of the last stage.
  const int overread = (kWgmmaRows + plan.width - plan.wide_rows()) * kChunkBytes;
  const int fixed = kSwizzleAlignment + std::max(overread, plan.warpgroups * plan.staging_bytes());
  const int64_t waves = ceil_div(int64_t(plan.tokens.count) * plan.weights.count, plan.clusters);
  const int useful = int(std::clamp<int64_t>(waves * plan.steps, 2, kMaxStages));
  plan.stages = std::min(useful, (gpu.shared_bytes_per_block - fixed) / plan.stage_bytes());
  plan.shared_bytes = fixed + plan.stages * plan.stage_bytes();
}

}  // namespace

Plan make_plan(const GemmArgs& args, const Gpu& gpu) {
  constexpr int kBandTokens = 2048;         // about as many as one wave has rows of the weights
  constexpr int kPrefetchBytes = 48 << 10;  // of a block: what memory delivers between two kernels
  Plan plan = remembered_tiling(args, gpu);
  plan.staged = can_stage(plan, args);
  add_stages(plan, args, gpu);
  plan.band = std::max(1, kBandTokens / (plan.tokens.rows * plan.tokens.cluster));
  plan.weights_read_once = plan.tokens.count <= plan.band;
  const int step_bytes = plan.chunks_per_stage * plan.matrices() * plan.weights.rows * kChunkBytes;
  plan.prefetch_steps = std::min(plan.steps, ceil_div(kPrefetchBytes, step_bytes));
  return plan;
}

}  // namespace qk::sm90
