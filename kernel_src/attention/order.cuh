// The order of a query's arithmetic, which every kernel on the tensor cores keeps.
//
// The context is cut into spans, tiles and steps, counted from the sequence's first token.
//  - A score is one chain of mma over the head's values.
//  - A span starts from nothing and takes its tiles in order. A tile raises the top score, shrinks
//    what has been summed, and then adds its steps in order: weights, rounded to 16 bits, by
//    values.
//  - Spans are folded from the first to the last.
// Keys that a query does not attend to change no bit, so kernels may take or skip them. Scores are
// independent by key, sums of values by column, and spans of each other until they are folded.
#pragma once

#include <cfloat>

#include "attention/attention.h"
#include "common/ptx/math.cuh"
#include "common/vector.cuh"
#include "common/warp.cuh"

namespace qk::attention {

constexpr int kStep = 16;  // what one mma sums over: keys, or a head's values
constexpr int kTile = 128;
// A longer span would leave few decoding blocks on a short context, and a shorter one would have a
// prefill spend its shared memory's bandwidth on folding.
constexpr int kSpan = 512;
constexpr int kTileSteps = kTile / kStep, kSpanTiles = kSpan / kTile;

// A warp holds 16 rows of a step as two of mma's results side by side. Of its eight elements, each
// lane has four in each of two rows.
constexpr int kWarpRows = 16, kStepElements = 8;
constexpr int kRowLanes = 4;

QK_DEVICE constexpr int half_of(int element) { return element / 2 % 2; }
QK_DEVICE int row_in(int half) { return lane_index() / kRowLanes + half * 8; }
QK_DEVICE constexpr int offset_of(int element) { return element / 4 * 8 + element % 2; }
QK_DEVICE int column_of(int element) { return offset_of(element) + lane_index() % kRowLanes * 2; }

// Scores stay unscaled until they become weights, so a negative scale goes into the queries.
struct Scale {
  float per_score;  // positive, in units of log2
  uint32_t signs;   // to flip in a pair of a query's values

  Scale() = default;
  explicit Scale(float scale)
      : per_score(fmaxf(fabsf(scale) * 1.44269504089f, FLT_MIN)),
        signs(scale < 0 ? 0x80008000u : 0) {}

  QK_DEVICE float weight(float score, float top) const {
    return ptx::exp2(__fmul_rn(__fsub_rn(score, top), per_score));
  }
};

// A query's best score so far, and the sum of its weights. The best score's weight is 1.
struct Softmax {
  float top = -FLT_MAX;  // finite, so that scores of -inf weigh nothing
  float sum = 0;         // within a span, this lane's part

  // Returns the factor by which sums of values must shrink too.
  QK_DEVICE float raise(float new_top, const Scale& scale) {
    const float old_top = top;
    top = fmaxf(top, new_top);
    const float shrink = scale.weight(old_top, top);
    sum = __fmul_rn(sum, shrink);
    return shrink;
  }

  QK_DEVICE void add(float step_sum) { sum = __fadd_rn(sum, step_sum); }

  QK_DEVICE Softmax of_whole_row() const { return {top, warp_sum(sum, kRowLanes)}; }

  // What turns sums of values into the result.
  QK_DEVICE float inverse() const { return __frcp_rn(sum); }
};

// This lane's part of a row's weights in one step.
QK_DEVICE float step_sum(const float* weights, int half) {
  const float* own = weights + 2 * half;
  return __fadd_rn(__fadd_rn(own[0], own[1]), __fadd_rn(own[4], own[5]));
}

// A step's weights as mma's first operand.
template <class T>
QK_DEVICE void round_weights(uint32_t (&operand)[4], const float* weights) {
#pragma unroll
  for (int i = 0; i < 4; ++i) operand[i] = pack_pair<T>(weights[2 * i], weights[2 * i + 1]);
}

// Folds a span into those before it. With none before, it gives the span's own bits.
class Fold {
 public:
  Fold() = default;
  QK_DEVICE Fold(Softmax& total, const Softmax& span, const Scale& scale) {
    const float top = fmaxf(total.top, span.top);
    of_total_ = scale.weight(total.top, top), of_span_ = scale.weight(span.top, top);
    total = {top, (*this)(total.sum, span.sum)};
  }

  QK_DEVICE float operator()(float total, float span) const {
    return fmaf(total, of_total_, __fmul_rn(span, of_span_));
  }

 private:
  float of_total_, of_span_;
};

}  // namespace qk::attention
