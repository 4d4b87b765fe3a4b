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

QK_DEVICE int own_column() { return threadIdx.x % kMaxHeadDim; }

// A span for each lane of a warp. Those past a row's end change nothing.
class Spans {
 public:
  QK_DEVICE Spans(const Partial* partials, int count) {
    if (count <= 0) return;
    if (lane_index() < count) own_ = partials[lane_index()].softmax[0];
#pragma unroll
    for (int s = 0; s < kWarpSize; ++s)
      columns_[s] = s < count ? partials[s].sums[own_column()] : 0;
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

// It loads kAhead spans at a time: one or two for each lane.
template <class T, int kAhead>
QK_DEVICE void fold_head(const Params& params, int row, int head, const Split& split,
                         SpanFold (&folds)[kWarpSize]) {
  Softmax total;
  float column = 0;
  const Partial* partials = &params.partial(row, split.first, head);
#pragma unroll 1
  for (int left = split.spans; left > 0; left -= kAhead, partials += kAhead) {
    const Spans first(partials, left), second(partials + kWarpSize, min(left, kAhead) - kWarpSize);
    first.fold_into(total, column, params.scale, folds);
    if (min(left, kAhead) > kWarpSize) second.fold_into(total, column, params.scale, folds);
  }
  if (own_column() < params.args.shape.head_dim) {
    params.args.out.at<T>(row, head)[own_column()] = from_float<T>(column * total.inverse());
  }
}

struct LastArrival {
  SpanFold folds[kAttendingWarps][kWarpSize];
  bool is_last;
};

// For the attending warps of a block that has stored a piece's partials. The last such block of a
// row folds them, so none waits for another.
template <class T>
QK_DEVICE void fold_if_last(const Params& params, const Piece& piece, int head_block,
                            int first_head, int heads, LastArrival& shared) {
  ptx::sync_warps(kAttendingWarps);
  if (threadIdx.x == 0) {
    int* count = params.args.arrivals + piece.row * params.head_blocks.value + head_block;
    const int own = piece.end_span - piece.first_span;
    shared.is_last = ptx::add_in_order(count, own) + own == piece.split.spans;
    if (shared.is_last) *count = 0;
  }
  ptx::sync_warps(kAttendingWarps);
  if (!shared.is_last) return;
#pragma unroll 1
  for (int head = threadIdx.x / kMaxHeadDim; head < heads;
       head += kAttendingWarps * kWarpSize / kMaxHeadDim) {
    fold_head<T, kWarpSize>(params, piece.row, first_head + head, piece.split,
                            shared.folds[warp_index()]);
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
    fold_head<T, 2 * kWarpSize>(params, blockIdx.x, head, split, folds[warp_index()]);
  }
}

}  // namespace qk::attention::decoding
