// silu(first) * second, or else their sum, for the projections that an adapter keeps from fusing.
#pragma once

#include "common/gpu.h"
#include "common/types.h"

namespace qk::step {

// The matrices' rows are dense, and those of `out` follow each other.
struct CombineArgs {
  DType dtype;
  bool gates, has_whole_vectors;
  void* out;
  const void *first, *second;
  int64_t rows, width, first_stride, second_stride;
};

void combine_cpu(const CombineArgs& args, int64_t first_row, int64_t end_row);

void combine_cuda(const CombineArgs& args, const Stream& stream);

}  // namespace qk::step
