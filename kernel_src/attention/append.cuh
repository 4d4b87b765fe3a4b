// QK-norm and RoPE. A head of q, k or v belongs to eight lanes. Each holds values from the head's
// first half, and their partners in the rotation from the second.
#pragma once

#include "attention/attention.h"
#include "common/ptx/grid.cuh"
#include "rmsnorm/order.cuh"

namespace qk::attention {

constexpr int kLanesPerHead = kMaxHeadDim / kHeadDimStep;

// From each lane's part of the head's sum of squares. NaN marks a token with no place.
QK_DEVICE float scale_of(float sum, const AppendArgs& args, const AppendArgs::Place& place) {
  const float mean = warp_sum(sum, kLanesPerHead) / float(args.shape.head_dim);
  return !place.exists ? NAN : args.q_weight ? rsqrtf(mean + args.eps) : 1.0f;
}

// `side` is the half that `own` is from.
QK_DEVICE float rotate(int side, float own, float partner, float cos, float sin) {
  return fmaf(own, cos, (side == 0 ? -partner : partner) * sin);
}

// A lane's vector from each half of a head that suits the tensor cores. R is the type of RoPE.
template <class T, class R>
class NewHead {
 public:
  // Loads all but the head itself. An index past the token's heads does nothing.
  QK_DEVICE NewHead(const AppendArgs& args, int token, int index)
      : args_(args),
        half_(args.shape.head_dim / 2),
        active_(start() < half_ && index < args.count_heads()),
        place_(args.place_of(token)),
        head_(args.head_of<T>(token, index, place_)) {
#pragma unroll
    for (int side = 0; side < 2 && active_; ++side) {
      const int offset = start() + side * half_;
      weight_[side] = head_.weights ? Vector<T>::load(head_.weights + offset)
                                    : Vector<T>::of([](int) { return 1.0f; });
      cos_[side] = Vector<R, kLength>::load(args.cos.at<R>(token, 0) + offset);
      sin_[side] = Vector<R, kLength>::load(args.sin.at<R>(token, 0) + offset);
    }
  }

  // For all lanes of a warp.
  QK_DEVICE void compute() {
    Vector<T> x[2] = {};
#pragma unroll
    for (int side = 0; side < 2 && active_; ++side)
      x[side] = Vector<T>::load(head_.source + start() + side * half_);
    const float scale =
        scale_of(norm::add_squares(norm::add_squares(0.0f, x[0]), x[1]), args_, place_);
    const auto normed = [&](int side, int i) { return x[side][i] * scale * weight_[side][i]; };
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Vector<T> rotated = Vector<T>::of([&](int i) {
        return rotate(side, normed(side, i), normed(1 - side, i), cos_[side][i], sin_[side][i]);
      });
      sides_[side] = head_.is_v ? x[side] : rotated;
    }
  }

  QK_DEVICE void store(T* target) const {
#pragma unroll
    for (int side = 0; side < 2 && active_; ++side)
      sides_[side].store(target + start() + side * half_);
  }

  // Into `out`, or the cache.
  QK_DEVICE void store() const {
    if (head_.is_q || place_.exists) store(head_.target);
  }

 private:
  static constexpr int kLength = kVectorLength<T>;

  static QK_DEVICE int start() { return threadIdx.x % kLanesPerHead * kLength; }

  const AppendArgs& args_;
  const int half_;
  const bool active_;
  const AppendArgs::Place place_;
  const AppendArgs::Head<T> head_;
  Vector<T> weight_[2] = {}, sides_[2];
  Vector<R, kLength> cos_[2] = {}, sin_[2] = {};
};

}  // namespace qk::attention
