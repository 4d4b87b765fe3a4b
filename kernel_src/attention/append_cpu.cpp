// A head is read twice, the second time from the processor's cache. Each token is on one thread.
#include <cmath>

#include "attention/attention.h"
#include "common/simd.h"

namespace qk {
namespace {

using simd::Floats;
using simd::kLanes;

template <class T>
QK_HOST_DEVICE float norm_scale(const T* x, int size, float eps) {
  Floats sums{};
  for (int i = 0; i < size; i += kLanes) {
    const Floats values = simd::load(x + i, size - i);
    sums += values * values;
  }
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return 1 / std::sqrt(sum / float(size) + eps);
}

// R is the type of RoPE.
template <class T, class R>
QK_HOST_DEVICE void append_token(const AppendArgs& args, int token) {
  const AppendArgs::Place place = args.place_of(token);
  const int size = args.shape.head_dim, half = size / 2;
  const R *cos = args.cos.at<R>(token, 0), *sin = args.sin.at<R>(token, 0);
  for (int index = 0; index < (place.exists ? args.count_heads() : args.shape.q_heads); ++index) {
    const auto head = args.head_of<T>(token, index, place);
    if (head.is_v) {
      memcpy(head.target, head.source, size * sizeof(T));
      continue;
    }
    const float scale = !place.exists  ? NAN
                        : head.weights ? norm_scale(head.source, size, args.eps)
                                       : 1;
    for (int i = 0; i < half; i += kLanes) {
      const auto load = [&](const auto* values, int side) {
        return simd::load(values + side * half + i, half - i);
      };
      Floats normed[2];
      for (int side = 0; side < 2; ++side) {
        normed[side] = load(head.source, side) * scale;
        if (head.weights) normed[side] *= load(head.weights, side);
      }
      simd::store(head.target + i, normed[0] * load(cos, 0) - normed[1] * load(sin, 0), half - i);
      simd::store(head.target + half + i, normed[1] * load(cos, 1) + normed[0] * load(sin, 1),
                  half - i);
    }
  }
}

QK_CPU_CLONES void append_tokens(const AppendArgs& args, int first, int end) {
  dispatch_float(args.shape.dtype, [&](auto type) {
    using T = decltype(type);
    for (int token = first; token < end; ++token) {
      args.fp32_rope ? append_token<T, float>(args, token) : append_token<T, T>(args, token);
    }
  });
}

}  // namespace

void append_cpu(const AppendArgs& args, int64_t first_token, int64_t end_token) {
  append_tokens(args, int(first_token), int(end_token));
}

}  // namespace qk
