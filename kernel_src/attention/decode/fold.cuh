// Folds the spans of the rows that were split, with a thread for each column of a head. Latency
// bounds the speed, so many loads are in flight, and the spans' factors are worked out side by
// side.
#pragma once

#include "attention/decode/work.cuh"
#include "common/ptx/grid.cuh"

namespace qk::attention::decoding {

struct alignas(kVectorBytes) SpanFold {
  Fold fold;
  float sum;  // of the span's weights
};

// A span for each lane of a warp. Those past a row's end change nothing.
class Spans {
 public:
  QK_DEVICE Spans(const Partial* partials, int count) {
    if (count <= 0) return;
    if (lane_index() < count) own_ = partials[lane_index()].softmax[0];
#pragma unroll
    for (int s = 0; s < kWarpSize; ++s) columns_[s] = s < count ? partials[s].sums[threadIdx.x] : 0;
  }

  QK_DEVICE void fold_into(Softmax& total, float& column, const Scale& scale,
                           SpanFold (&folds)[kWarpSize]) const {
    const float through = fmaxf(total.top, warp_prefix_max(own_.top));
    const float previous = __shfl_up_sync(kAllLanes, through, 1);
    Softmax before{lane_index() == 0 ? total.top : previous};
    folds[lane_index()] = {Fold(before, own_, scale), own_.sum};
    total.top = __shfl_sync(kAllLanes, through, kWarpSize - 1);
    __syncwarp();
#pragma unroll
    for (int s = 0; s < kWarpSize; ++s) {
      const SpanFold span = folds[s];
      total.sum = span.fold(total.sum, span.sum), column = span.fold(column, columns_[s]);
    }
    __syncwarp();
  }

 private:
  Softmax own_;
  float columns_[kWarpSize];
};

template <class T>
QK_DEVICE void fold_head(const Params& params, int row, int head, const Split& split,
                         SpanFold (&folds)[kWarpSize]) {
  Softmax total;
  float column = 0;
  const Partial* partials = &params.partial(row, split.first, head);
#pragma unroll 1
  for (int left = split.spans; left > 0; left -= 2 * kWarpSize, partials += 2 * kWarpSize) {
    const Spans first(partials, left), second(partials + kWarpSize, left - kWarpSize);
    first.fold_into(total, column, params.scale, folds);
    if (left > kWarpSize) second.fold_into(total, column, params.scale, folds);
  }
  if (threadIdx.x < params.args.shape.head_dim) {
    params.args.out.at<T>(row, head)[threadIdx.x] = from_float<T>(column * total.inverse());
  }
}

// On an empty multiprocessor. One also fits beside a block that attends alone.
constexpr int kFoldBlocks = 4;

template <class T>
__global__ void __launch_bounds__(kMaxHeadDim, kFoldBlocks)
    fold_spans(const __grid_constant__ Params params) {
  __shared__ SpanFold folds[kMaxHeadDim / kWarpSize][kWarpSize];
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  const Split split = params.splits[blockIdx.x];
  if (split.spans == 0) return;
#pragma unroll 1
  for (int head = blockIdx.y; head < params.args.shape.q_heads; head += gridDim.y) {
    fold_head<T>(params, blockIdx.x, head, split, folds[warp_index()]);
  }
}

}  // namespace qk::attention::decoding
