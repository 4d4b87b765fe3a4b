// A row is read twice, the second time from the cache. The order of the sum depends on the width
// alone, and each row is on one thread.
#include <cmath>

#include "common/simd.h"
#include "rmsnorm/rmsnorm.h"

namespace qk {
namespace {

using simd::Floats;
using simd::kLanes;

// Calls f(start, count) on each vector of a row; only the last can be short.
template <class F>
QK_HOST_DEVICE void for_each_vector(int64_t start, int64_t width, F f) {
  for (; start + kLanes <= width; start += kLanes) f(start, kLanes);
  if (start < width) f(start, width - start);
}

template <class T>
QK_HOST_DEVICE float sum_of_squares(const T* x, int64_t width) {
  constexpr int kChains = 4;  // independent sums, to hide the latency of an addition
  Floats sums[kChains] = {};
  int64_t start = 0;
  for (; start + kChains * kLanes <= width; start += kChains * kLanes) {
#pragma GCC unroll 4
    for (int chain = 0; chain < kChains; ++chain) {
      const Floats values = simd::load(x + start + chain * kLanes);
      sums[chain] += values * values;
    }
  }
  Floats sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  for_each_vector(start, width, [&](int64_t i, int64_t count) {
    const Floats values = simd::load(x + i, count);
    sum += values * values;
  });
  return ((sum[0] + sum[4]) + (sum[1] + sum[5])) + ((sum[2] + sum[6]) + (sum[3] + sum[7]));
}

template <class T, class W>
QK_HOST_DEVICE void normalise_row(const RmsNormArgs& args, int64_t row) {
  const T* x = args.x.at<T>(row);
  if (args.residual.data) {
    const T* residual = args.residual.at<T>(row);
    T* summed = args.summed.at<T>(row);
    for_each_vector(0, args.width, [&](int64_t i, int64_t count) {
      simd::store(summed + i, simd::load(x + i, count) + simd::load(residual + i, count), count);
    });
    x = summed;
  }
  const float scale = 1 / std::sqrt(sum_of_squares(x, args.width) / float(args.width) + args.eps);
  const W* weight = static_cast<const W*>(args.weight);
  T* out = args.out.at<T>(row);
  for_each_vector(0, args.width, [&](int64_t i, int64_t count) {
    simd::store(out + i, simd::load(x + i, count) * scale * simd::load(weight + i, count), count);
  });
}

QK_CPU_CLONES void normalise_rows(const RmsNormArgs& args, int64_t first_row, int64_t end_row) {
  dispatch_float(args.dtype, [&](auto type) {
    using T = decltype(type);
    for (int64_t row = first_row; row < end_row; ++row) {
      args.fp32_weight ? normalise_row<T, float>(args, row) : normalise_row<T, T>(args, row);
    }
  });
}

}  // namespace

void rmsnorm_cpu(const RmsNormArgs& args, int64_t first_row, int64_t end_row) {
  normalise_rows(args, first_row, end_row);
}

}  // namespace qk
