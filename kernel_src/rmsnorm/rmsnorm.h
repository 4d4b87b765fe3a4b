// out = x * rsqrt(mean(x^2) + eps) * weight. With a residual, x + residual is rounded, stored to
// `summed` and normalised in place of x.
#pragma once

#include "common/gpu.h"
#include "common/rows.h"

namespace qk {

struct RmsNormArgs {
  DType dtype;
  bool fp32_weight;
  float eps;
  int64_t rows;
  int64_t width;
  const void* weight;
  Rows x;
  Rows out;       // may be x
  Rows residual;  // both or neither
  Rows summed;
};

void rmsnorm_cpu(const RmsNormArgs& args, int64_t first_row, int64_t end_row);

void rmsnorm_cuda(const RmsNormArgs& args, const Stream& stream);

}  // namespace qk
