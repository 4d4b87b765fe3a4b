// Routing and experts on the CPU. Each expert's two products are spread over all threads.
#include <numeric>
#include <vector>

#include "common/simd.h"
#include "experts/experts.h"
#include "experts/route.h"
#include "gemm/cpu/gemm.h"

namespace qk::experts {
namespace {

struct Alone {
  static constexpr int kSize = 1;

  int rank() const { return 0; }
  uint64_t max(uint64_t key) const { return key; }
  float sum(float value) const { return value; }
};

// Fills in the places, and returns the end of each expert's rows.
std::vector<int> sort(const Args& args) {
  const Groups& groups = args.gate_up.groups;
  const auto expert_of = [&](int pair) {
    return args.ids.at(pair / args.top_k, pair % args.top_k);
  };
  std::vector<int> cursors(groups.experts);
  for (int pair = 0; pair < args.pairs(); ++pair) {
    if (groups.has(expert_of(pair))) ++cursors[expert_of(pair)];
  }
  std::exclusive_scan(cursors.begin(), cursors.end(), cursors.begin(), 0);
  for (int pair = 0; pair < args.pairs(); ++pair) {
    args.places[pair] = groups.has(expert_of(pair)) ? cursors[expert_of(pair)]++ : -1;
  }
  return cursors;
}

template <class T>
void spread(const Args& args, int64_t token) {
  for (int j = 0; j < args.top_k; ++j) {
    const int place = args.places[token * args.top_k + j];
    if (place < 0) continue;
    std::copy_n(args.x.at<T>(token, 0), args.gate_up.k, args.gate_up.a.at<T>(place, 0));
  }
}

template <class T>
GemmArgs part_of(const GemmArgs& all, int expert, int first_row, int rows) {
  GemmArgs part = all;
  part.m = rows, part.groups = {};
  part.a.data = all.a.at<T>(first_row, 0), part.out.data = all.out.at<T>(first_row, 0);
  for (int i = 0; i < 1 + all.gated; ++i) {
    part.b[i] = all.weight_of(expert, i), part.scales[i] = all.scales_of(expert, i);
  }
  return part;
}

template <class T>
QK_CPU_CLONES void add_up(const Args& args, int64_t token) {
  for (int column = 0; column < args.down.n; column += simd::kLanes) {
    const int count = args.down.n - column;
    simd::Floats sums{};
    for (int j = 0; j < args.top_k; ++j) {
      const int place = args.places[token * args.top_k + j];
      const float weight = place < 0 ? NAN : *args.weights.at<float>(token, j);
      sums += weight * simd::load(args.down.out.at<T>(std::max(place, 0), column), count);
    }
    if (args.residual.data) sums += simd::load(args.residual.at<T>(token, column), count);
    simd::store(args.out.at<T>(token, column), sums, count);
  }
}

}  // namespace

void route_cpu(const RouteArgs& args, int64_t first_token, int64_t end_token) {
  dispatch_float(args.dtype, [&](auto type) {
    for (int64_t token = first_token; token < end_token; ++token) {
      route_token<decltype(type)>(args, token, Alone{});
    }
  });
}

void run_cpu(const Args& args, ParallelFor parallel_for) {
  const auto for_each_token = [&](void (*f)(const Args&, int64_t)) {
    parallel_for(args.tokens, int64_t(args.top_k) * args.down.n, [&](int64_t token, int64_t end) {
      for (; token < end; ++token) f(args, token);
    });
  };
  const std::vector<int> ends = sort(args);
  dispatch_float(args.down.dtype, [&](auto type) {
    using T = decltype(type);
    for_each_token(spread<T>);
    for (int expert = 0, row = 0; expert < int(ends.size()); row = ends[expert++]) {
      if (row == ends[expert]) continue;
      for (const GemmArgs* product : {&args.gate_up, &args.down}) {
        gemm_cpu(part_of<T>(*product, expert, row, ends[expert] - row), parallel_for);
      }
    }
    for_each_token(add_up<T>);
  });
}

}  // namespace qk::experts
