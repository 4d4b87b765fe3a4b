// Chooses among all tilings by a model of their time.
#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "gemm/families.h"
#include "gemm/sm90/plan.h"

namespace qk::sm90 {
namespace {

// The model's constants are in a multiprocessor's cycles. They were fitted to rank tilings as an
// H100 and an H200 do, so its differences mean more than its totals.
constexpr double kTensorSlowdown = 1.7;    // the clock drops while the tensor cores work
constexpr double kTallOperandCycles = 31;  // to read it from shared memory, for one wgmma
constexpr double kRowWriteCycles = 0.23;   // that a copy's row keeps wgmma from shared memory
constexpr double kTokenRowCycles = 1.33;   // to reach a block from L2
constexpr double kWeightRowCycles = 2.65;  // and from memory
constexpr double kMissingRowCycles = 1.2;
constexpr double kL2BytesPerCycle = 3600;
constexpr double kMulticastCost = 1.11;  // beside a plain copy
constexpr double kIdleCost = 0.43;       // of the memory's rate, per share of idle multiprocessors
constexpr double kShortRunCost = 0.00065;  // and per row of a tile, as each is read in shorter runs
constexpr double kTileCycles = 180, kCyclesPerColumn = 6, kClusterCycles = 80;
constexpr double kEarlyStartCycles = 2130;  // gained if all of the next kernel's blocks find room

Plan tiled(const GemmArgs& args, const Gpu& gpu, Form form, int width, int warpgroups,
           int group_rows, std::array<int, 2> cluster) {
  const bool flipped = is_flipped(form);
  const int tall = warpgroups * group_rows;
  Plan plan{form, width, warpgroups, group_rows};
  plan.weights = {flipped ? width : tall, cluster[0]};
  plan.weights.count = ceil_div(count_weight_tiles(args, plan.weights.rows), cluster[0]);
  plan.tokens = {flipped ? tall : width, cluster[1]};
  plan.tokens.count = ceil_div(args.m, plan.tokens.rows * cluster[1]);
  // Tokens are shared out evenly.
  if (flipped) plan.group_rows = ceil_div(args.m, plan.tokens.count * cluster[1] * warpgroups);
  plan.tokens.rows =
      flipped ? warpgroups * plan.group_rows : ceil_div(args.m, plan.tokens.count * cluster[1]);
  plan.wide_rows = flipped ? plan.weights.rows : plan.tokens.rows;
  plan.cluster = cluster[0] * cluster[1];
  const int64_t count = int64_t(plan.tokens.count) * plan.weights.count;
  plan.clusters = int(std::min<int64_t>(count, gpu.resident_clusters[plan.cluster]));
  return plan;
}

// The 8-norm: limits that are close do not overlap perfectly.
double soft_maximum(std::initializer_list<double> limits) {
  const auto square = [](double value) { return value * value; };
  double sum = 0;
  for (const double limit : limits) sum += square(square(square(limit)));
  return std::sqrt(std::sqrt(std::sqrt(sum)));
}

// How many rows L2 sends for one chunk of a block's tile.
double rows_from_l2(const Plan& plan) {
  const auto multicast = [](int blocks) { return blocks > 1 ? kMulticastCost / blocks : 1.0; };
  // L2 merges the requests of nearby blocks for the same lines, unless they are multicast. The
  // fewer tiles of tokens there are, the more such blocks want the same one.
  const double unmerged = std::min(1.0, 0.36 + 0.052 * plan.tokens.count * plan.tokens.cluster);
  return plan.matrices() * plan.weights.rows * multicast(plan.tokens.cluster) +
         plan.tokens.rows * (plan.weights.cluster > 1 ? multicast(plan.weights.cluster) : unmerged);
}

double cycles(const Plan& plan, const GemmArgs& args, const Gpu& gpu) {
  const double tiles = plan.tiles(), waves = plan.waves();
  const double weights = plan.matrices() * plan.weights.rows, tokens = plan.tokens.rows;
  const double missing =
      std::min(tokens, tokens * plan.tokens.count * plan.tokens.cluster - args.m);

  // Multiprocessors come in groups that share a path to L2. A grid of half the GPU gets all paths
  // only if it is dealt out evenly, as clusters are while there is room for two such grids.
  // Otherwise it may fill a few groups, and then so does each kernel that starts beside the one
  // before.
  const int room = gpu.resident_clusters[plan.cluster] * plan.cluster;
  const bool is_spread = plan.cluster > 1 && 2 * plan.blocks() <= room;
  const bool may_crowd = !is_spread && 2 * plan.blocks() <= gpu.multiprocessors;
  const double readers = is_spread ? tiles : waves * gpu.multiprocessors;
  const double idle = 1 - tiles / waves / gpu.multiprocessors;
  const double spare = may_crowd ? 0 : std::min(1.0, double(room) / plan.blocks() - 1);

  // What each of four limits allows for one chunk of K.
  const int joined = plan.form == Form::kGatedFlipped ? 2 : 1;
  const double wgmmas = kChunk / 16 * plan.matrices() / joined * plan.warpgroups;
  const double arithmetic = wgmmas * joined * plan.width / 2 * kTensorSlowdown;
  const double shared_memory = wgmmas * (kTallOperandCycles + joined * plan.width / 4) +
                               kRowWriteCycles * (weights + tokens);
  const double tensor = waves * std::max(arithmetic, shared_memory);
  const double block =
      waves * (kWeightRowCycles * weights + kTokenRowCycles * tokens + kMissingRowCycles * missing);
  const double l2 = readers * rows_from_l2(plan) * kChunkBytes / kL2BytesPerCycle;
  const double memory = double(plan.matrices()) * args.n * kChunkBytes *
                        (1 + kIdleCost * idle + kShortRunCost * weights) /
                        gpu.memory_bytes_per_cycle;

  // Even a few spare multiprocessors help, because they take the blocks that would start last.
  return ceil_div(args.k, kChunk) * soft_maximum({tensor, block, l2, memory}) +
         waves * (kTileCycles + kCyclesPerColumn * plan.width * plan.warpgroups) +
         (plan.cluster > 1) * kClusterCycles - std::sqrt(std::sqrt(spare)) * kEarlyStartCycles;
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
          const int smaller = is_flipped(kForm)
                                  ? std::max(warpgroups * (rows - 8), (warpgroups - 1) * kWgmmaRows)
                                  : narrower;
          if (share > smaller && cluster[1] <= args.m && plan.clusters > 0) f(plan);
        }
      }
    }
    narrower = width;
  }
}

template <class F>
void for_each_plan(const GemmArgs& args, const Gpu& gpu, F f) {
  const bool may_flip = args.m >= kWgmmaRows / 2;
  if (args.gated) {
    for_each_plan<Form::kGated>(args, gpu, widths<Form::kGated>(), f);
    if (may_flip) for_each_plan<Form::kGatedFlipped>(args, gpu, widths<Form::kGatedFlipped>(), f);
  } else {
    for_each_plan<Form::kUsual>(args, gpu, widths<Form::kUsual>(), f);
    if (may_flip) for_each_plan<Form::kFlipped>(args, gpu, widths<Form::kFlipped>(), f);
  }
}

Plan best_tiling(const GemmArgs& args, const Gpu& gpu) {
  Plan best{};
  double least = INFINITY;
  int index = 0;
  for_each_plan(args, gpu, [&](const Plan& plan) {
    const double time =
        forced_gemm_tiling >= 0 ? index++ != forced_gemm_tiling : cycles(plan, args, gpu);
    if (time < least) least = time, best = plan;
  });
  if (forced_gemm_tiling >= 0) check_forced_tiling(index);
  return best;
}

}  // namespace

// The search takes far longer than a launch, so its result is kept.
Plan choose_tiling(const GemmArgs& args, const Gpu& gpu) {
  constexpr size_t kMostRemembered = 4096;
  thread_local std::map<std::array<int64_t, 8>, Plan> tilings;
  if (tilings.size() >= kMostRemembered) tilings.clear();
  const std::array<int64_t, 8> key{args.m,         args.n,     args.k,    args.b[0].rows,
                                   args.b[1].rows, args.gated, gpu.index, forced_gemm_tiling};
  const auto found = tilings.find(key);
  return (found != tilings.end() ? found : tilings.emplace(key, best_tiling(args, gpu)).first)
      ->second;
}

}  // namespace qk::sm90

std::vector<qk::Tiling> qk::list_sm90_tilings(const GemmArgs& args, const Gpu& gpu) {
  std::vector<Tiling> all;
  sm90::for_each_plan(args, gpu, [&](const sm90::Plan& plan) {
    all.push_back({is_flipped(plan.form), plan.width, plan.warpgroups, plan.group_rows,
                   plan.weights.cluster, plan.tokens.cluster, sm90::cycles(plan, args, gpu)});
  });
  return all;
}
