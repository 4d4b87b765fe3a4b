// Lists the tilings of a product, and chooses the one that cost.h expects to be fastest.
#include <array>
#include <map>

#include "gemm/families.h"
#include "gemm/sm90/cost.h"

namespace qk::sm90 {
namespace {

constexpr Costs kCosts;

// A tiling is chosen for a rounded number of tokens, so that nearby numbers share one search.
// Tiles come in steps of eight anyway, and larger steps add under 2% to the tokens.
GemmArgs with_rounded_tokens(GemmArgs args) {
  int step = 8;
  while (step < args.m / 64 / 2 && step < 1024) step *= 2;
  args.m = round_up(args.m, step);
  return args;
}

Plan tiled(const GemmArgs& args, const Gpu& gpu, const Tiling& tiling) {
  const Form form = tiling.flipped ? (args.gated ? Form::kGatedFlipped : Form::kFlipped)
                                   : (args.gated ? Form::kGated : Form::kUsual);
  const int tall = tiling.warpgroups * tiling.group_rows;
  Plan plan{form, count_bits(args.format), tiling.width, tiling.warpgroups, tiling.group_rows};
  Cut &weights = plan.weights, &tokens = plan.tokens;
  weights = {tiling.flipped ? plan.width : tall, tiling.weight_cluster};
  weights.count = ceil_div(count_weight_tiles(args, weights.rows), weights.cluster);
  tokens = {tiling.flipped ? tall : plan.width, tiling.token_cluster};
  tokens.count = args.groups ? args.groups.count : ceil_div(args.m, tokens.rows * tokens.cluster);
  if (args.groups) {
    if (!args.groups.list) tokens.rows = 1;
  } else {  // tokens are shared out evenly
    const int tiles = tokens.count * tokens.cluster;
    if (tiling.flipped) plan.group_rows = ceil_div(args.m, tiles * plan.warpgroups);
    tokens.rows = tiling.flipped ? plan.warpgroups * plan.group_rows : ceil_div(args.m, tiles);
  }
  plan.wide_rows = tiling.flipped ? weights.rows : tokens.rows;
  plan.cluster = weights.cluster * tokens.cluster;
  const int64_t count = int64_t(tokens.count) * weights.count;
  plan.clusters = int(std::min<int64_t>(count, gpu.resident_clusters[plan.cluster]));
  plan.has_relay = plan.is_packed() && !args.groups && plan.warpgroups == 1 &&
                   plan.width <= kWidestRelay && plan.waves() == 1;
  return plan;
}

// Calls f on each tiling of this form that is no larger than its share of the tokens needs. It
// leaves out those whose tile, in a plan without clusters, `is_hopeless`.
template <Form kForm, int... kWidths, class IsHopeless, class F>
void for_each_tiling(const GemmArgs& args, const Gpu& gpu, std::integer_sequence<int, kWidths...>,
                     IsHopeless is_hopeless, F f) {
  constexpr bool kFlipped = is_flipped(kForm);
  constexpr std::array<int, 2> kClusters[] = {{1, 1}, {2, 1}, {1, 2}, {1, 3},
                                              {4, 1}, {2, 2}, {1, 4}};
  constexpr int kAll[] = {0, kWidths...};
  const bool packed = args.format != WeightFormat::kPlain;
  const int most_rows = max_group_rows(kForm, packed);
  // Large tiles come first, since with many tokens they make most others hopeless.
  for (int w = sizeof...(kWidths); w > 0; --w) {
    const int width = kAll[w];
    for (int warpgroups = max_warpgroups(width, kForm, packed); warpgroups > 0; --warpgroups) {
      const int with_one_less = (warpgroups - 1) * most_rows;
      for (int rows = most_rows; rows > 8 && warpgroups * rows > with_one_less; rows -= 8) {
        const int tokens = kFlipped ? warpgroups * rows : width;
        const int smaller =
            kFlipped ? std::max(tokens - 8 * warpgroups, with_one_less) : kAll[w - 1];
        if (args.m <= smaller) continue;
        // Fewer rows only make more tiles.
        if (is_hopeless(tiled(args, gpu, {kFlipped, width, warpgroups, rows, 1, 1}))) break;
        for (const auto [weight_cluster, token_cluster] : kClusters) {
          const int token_tiles = round_up(ceil_div(args.m, tokens), token_cluster);
          if (args.m > int64_t(smaller) * token_tiles &&
              gpu.resident_clusters[weight_cluster * token_cluster] > 0) {
            f(Tiling{kFlipped, width, warpgroups, rows, weight_cluster, token_cluster});
          }
        }
      }
    }
  }
}

template <class... F>
void for_each_tiling(const GemmArgs& args, const Gpu& gpu, F... f) {
  const bool may_flip = args.m >= kWgmmaRows / 2;
  if (args.format != WeightFormat::kPlain) {
    args.gated ? for_each_tiling<Form::kGated>(args, gpu, PackedWidths{}, f...)
               : for_each_tiling<Form::kUsual>(args, gpu, PackedWidths{}, f...);
  } else if (args.gated) {
    for_each_tiling<Form::kGated>(args, gpu, widths<Form::kGated>(), f...);
    if (may_flip) {
      for_each_tiling<Form::kGatedFlipped>(args, gpu, widths<Form::kGatedFlipped>(), f...);
    }
  } else {
    for_each_tiling<Form::kUsual>(args, gpu, widths<Form::kUsual>(), f...);
    if (may_flip) for_each_tiling<Form::kFlipped>(args, gpu, widths<Form::kFlipped>(), f...);
  }
}

Tiling with_cycles(Tiling tiling, const GemmArgs& args, const Gpu& gpu) {
  tiling.cycles = CostModel(tiled(args, gpu, tiling), args, gpu, kCosts).cycles();
  return tiling;
}

Tiling best_tiling(const GemmArgs& args, const Gpu& gpu) {
  Tiling best{};
  best.cycles = INFINITY;
  for_each_tiling(
      args, gpu,
      [&](const Plan& plan) { return CostModel(plan, args, gpu, kCosts).floor() >= best.cycles; },
      [&](Tiling tiling) {
        if (args.norm.weight && tiling.weight_cluster * tiling.token_cluster > 1) return;
        tiling = with_cycles(tiling, args, gpu);
        if (tiling.cycles < best.cycles) best = tiling;
      });
  return best;
}

// The search takes longer than a launch, so its result is kept.
Tiling remembered_tiling(const GemmArgs& args, const Gpu& gpu) {
  constexpr size_t kMostRemembered = 1 << 14;
  thread_local std::map<std::array<int64_t, 11>, Tiling> tilings;
  if (tilings.size() >= kMostRemembered) tilings.clear();
  const auto [entry, is_new] = tilings.try_emplace(
      {args.m, args.n, args.k, args.b[0].rows, args.b[1].rows, args.gated, args.fp32_out,
       int(args.format), args.has_settled_weights, bool(args.norm.weight), gpu.index});
  if (is_new) entry->second = best_tiling(args, gpu);
  return entry->second;
}

Tiling forced_tiling(const GemmArgs& args, const Gpu& gpu) {
  Tiling forced{};
  int count = 0;
  for_each_tiling(
      args, gpu, [](const Plan&) { return false; },
      [&](const Tiling& tiling) {
        if (count++ == forced_gemm_tiling) forced = tiling;
      });
  check_forced_tiling(count);
  return forced;
}

// In a step, a small product's weights are in shared memory before its tokens exist. So thicker
// tiles take no longer, and they leave multiprocessors to the kernels that follow.
Tiling thickened(const Tiling& tiling, const GemmArgs& args, const Gpu& gpu) {
  constexpr int kLeastRows = 32;
  if (tiling.warpgroups > 1) return tiling;
  if (args.format != WeightFormat::kPlain) {  // a warp takes as long over no rows as over eight
    return {false, tiling.width, 1, round_up(tiling.group_rows, kLeastRows), 1, 1};
  }
  int rows = std::max(kLeastRows, tiling.group_rows);
  while (rows < kWgmmaRows && count_weight_tiles(args, rows) > gpu.multiprocessors * 4 / 5)
    rows += 8;
  const int64_t bytes = (int64_t(rows) * (1 + args.gated) + args.m) * args.k * 2;
  if (bytes > gpu.preloadable_bytes()) return tiling;
  return {false, round_up(args.m, kNarrowest), 1, rows, 1, 1};
}

// Tiles are as large as can be, unless smaller ones share out a few groups more evenly. Two blocks
// share the tokens of large groups, if the weights divide between them.
Tiling grouped_tiling(const GemmArgs& args, const Gpu& gpu) {
  const bool packed = args.format != WeightFormat::kPlain;
  const auto cluster = [&](int rows) {
    const bool is_large = args.groups.most_tokens == kLargestGroups;
    return is_large && count_weight_tiles(args, rows) % 2 == 0 && gpu.resident_clusters[2] ? 2 : 1;
  };
  if (!packed && args.groups.most_tokens == kLargestGroups) {
    const int width = args.gated ? kGroupedWidth / 2 : kGroupedWidth;
    return {true, width, kLargestGroups / kWgmmaRows, kWgmmaRows, cluster(width), 1};
  }
  constexpr int kTileCost = 16;  // in rows
  const Form form = args.gated ? Form::kGated : Form::kUsual;
  const int width = packed && !args.groups.list ? kNarrowest : args.groups.most_tokens;
  const int most_rows = max_group_rows(form, packed);
  Tiling best{};
  best.cycles = INFINITY;
  for (int warpgroups = 1; warpgroups <= max_warpgroups(width, form, packed); ++warpgroups) {
    for (int rows = most_rows / 2; rows <= most_rows; rows += 8) {
      const int tall = warpgroups * rows;
      const int64_t tiles = int64_t(args.groups.count) * count_weight_tiles(args, tall);
      const double cost = ceil_div(tiles, gpu.multiprocessors) * (tall + kTileCost);
      if (cost < best.cycles) best = {false, width, warpgroups, rows, cluster(tall), 1, cost};
    }
  }
  return best;
}

}  // namespace

Plan choose_tiling(const GemmArgs& args, const Gpu& gpu) {
  if (args.groups) return tiled(args, gpu, grouped_tiling(args, gpu));
  const auto choose = forced_gemm_tiling >= 0 ? forced_tiling : remembered_tiling;
  Tiling tiling = choose(with_rounded_tokens(args), gpu);
  if (args.has_settled_weights && args.m <= kWidestNarrow) tiling = thickened(tiling, args, gpu);
  if (args.norm.weight) tiling.weight_cluster = tiling.token_cluster = 1;
  return tiled(args, gpu, tiling);
}

}  // namespace qk::sm90

std::vector<qk::Tiling> qk::list_sm90_tilings(const GemmArgs& args, const Gpu& gpu) {
  using namespace sm90;
  const GemmArgs rounded = with_rounded_tokens(args);
  std::vector<Tiling> all;
  for_each_tiling(
      rounded, gpu, [](const Plan&) { return false; },
      [&](const Tiling& tiling) { all.push_back(with_cycles(tiling, rounded, gpu)); });
  return all;
}
