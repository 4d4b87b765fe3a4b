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
template <class T, class Team>
QK_HOST_DEVICE void route_token(const RouteArgs& args, int64_t token, Team team) {
  using namespace sampling;
  const T* logits = args.logits.at<T>(token, 0);
  int64_t* ids = args.ids + token * args.top_k;
  float* weights = args.weights + token * args.top_k;
  Key last = 0;
  float highest = 0;
  double total = 0;  // in fp32, hundreds of terms would lose several bits
  for (int j = 0; j < args.top_k; ++j) {
    Key best = 0;
    for (int e = team.rank(); e < args.experts; e += Team::kSize) {
      const float logit = to_float(logits[e]);
      const Key key = make_key(logit == logit ? ordinal_of(logit) : kOrdinalOfNan, e);
      if (j == 0 || key < last) best = higher(best, key);
    }
    last = team.max(best);
    if (j == 0) highest = score_of(last);
    const float weight = expf(score_of(last) - highest);
    total += weight;
    if (j % Team::kSize == team.rank()) ids[j] = id_of(last), weights[j] = weight;
  }
  if (!args.normalizes) {
    double share = 0;
    for (int e = team.rank(); e < args.experts; e += Team::kSize) {
      share += expf(to_float(logits[e]) - highest);
    }
    total = team.sum(float(share));
  }
  for (int j = team.rank(); j < args.top_k; j += Team::kSize) weights[j] /= float(total);
}

void route_cpu(const RouteArgs& args, int64_t first_token, int64_t end_token);

void route_cuda(const RouteArgs& args, const Stream& stream);

}  // namespace qk::experts
