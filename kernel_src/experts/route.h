// A token's best experts, and their shares of a softmax.
#pragma once

#include <cmath>

#include "common/convert.h"
#include "common/gpu.h"
#include "gemm/gemm.h"
#include "sampling/order.h"

namespace qk::experts {

struct RouteArgs {
  DType dtype;
  bool normalizes;
  int experts, top_k;
  Matrix logits;
  int64_t* ids;  // dense, like `weights`
  float* weights;
};

// A team shares a token: a warp of the GPU, or one thread of the CPU. Each round finds the highest
// key under the last. Keys are distinct, so the ids are too, whatever the logits hold.
//
// A member keeps its first few keys in registers, the highest first, and its first result too. For
// Qwen3's sizes on a GPU that is all of them.
template <class T, class Team>
QK_HOST_DEVICE void route_token(const RouteArgs& args, int64_t token, Team team) {
  using namespace sampling;
  constexpr int kKept = 4;
  const T* logits = args.logits.at<T>(token, 0);
  int64_t* ids = args.ids + token * args.top_k;
  float* weights = args.weights + token * args.top_k;
  const auto key_of = [&](int e) {
    const float logit = to_float(logits[e]);
    return make_key(logit == logit ? ordinal_of(logit) : kOrdinalOfNan, e);
  };
  Key kept[kKept], last = 0, first = 0, own = 0;
  for (int i = 0; i < kKept; ++i) {
    const int e = team.rank() + i * Team::kSize;
    const Key key = key_of(e < args.experts ? e : 0);  // so that no branch parts the loads
    kept[i] = e < args.experts ? key : 0;
  }
  for (int i = 1; i < kKept; ++i) {
    for (int j = i; j > 0; --j) {
      const Key high = higher(kept[j - 1], kept[j]);
      kept[j] = high == kept[j] ? kept[j - 1] : kept[j], kept[j - 1] = high;
    }
  }
  for (int j = 0; j < args.top_k; ++j) {
    Key best = kept[0];
    for (int e = team.rank() + kKept * Team::kSize; e < args.experts; e += Team::kSize) {
      if (const Key key = key_of(e); j == 0 || key < last) best = higher(best, key);
    }
    last = team.max(best);
    if (kept[0] == last) {
      for (int i = 0; i < kKept; ++i) kept[i] = i + 1 < kKept ? kept[i + 1] : 0;
    }
    if (j == 0) first = last;
    if (j == team.rank()) own = last;
    if (j % Team::kSize == team.rank()) ids[j] = id_of(last);
  }
  const auto weigh = [&](Key key) { return expf(score_of(key) - score_of(first)); };
  const auto weight_of = [&](int j) { return weigh(j == team.rank() ? own : key_of(int(ids[j]))); };
  double share = 0;  // in fp32, hundreds of terms would lose several bits
  for (int i = team.rank(); i < (args.normalizes ? args.top_k : args.experts); i += Team::kSize) {
    share += args.normalizes ? weight_of(i) : weigh(key_of(i));
  }
  const float total = team.sum(float(share));
  for (int j = team.rank(); j < args.top_k; j += Team::kSize) weights[j] = weight_of(j) / total;
}

void route_cpu(const RouteArgs& args, int64_t first_token, int64_t end_token);

void route_cuda(const RouteArgs& args, const Stream& stream);

}  // namespace qk::experts
