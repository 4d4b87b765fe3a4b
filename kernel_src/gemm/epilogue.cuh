// What every GPU kernel does before and after its chain of products. An element's accumulator
// starts as its residual, takes K in order, 16 at a time, then its bias, and is rounded once.
#pragma once

#include "common/vector.cuh"
#include "common/warp.cuh"
#include "gemm/gemm.h"

namespace qk {

// A rectangle of `out`, and how many rows of each operand exist in it.
struct Part {
  int first_token, first_column, tall_rows, wide_rows;
};

QK_DEVICE float swiglu(float gate, float up) {
  return __fmul_rn(__fdividef(gate, __fadd_rn(1.0f, __expf(-gate))), up);
}

// For a warp's accumulators: kStrips of 16 rows of the tall operand, by kWidth rows of the wide
// one. In a strip, a thread has two tall rows, kApart apart, by two neighbouring wide rows in each
// octet of them. Usually the tall operand is the weights, and if kFlipped the tokens.
template <class T, int kWidth, bool kFlipped, int kStrips = 1, int kApart = 8>
class Epilogue {
 public:
  static constexpr int kStripSums = kWidth / 2, kSums = kStrips * kStripSums;
  static_assert(kFlipped || kStrips == 1);

  // The first strip starts at tall row `first_row` of the part.
  QK_DEVICE Epilogue(const GemmArgs& args, const Part& part, int first_row)
      : args_(args), part_(part), tall_row_(first_row + lane() / 4) {}

  // For sums that are zero. All loads are issued before any is used, and overlap the first copies.
  QK_DEVICE void load_residual(float* sums) const {
    if (!args_.residual.data) return;
    if (has_whole_pairs<T>(args_.residual)) {
      for_each<T, 2>(args_.residual,
                     [&](T* in, int i) { sums[i] = *reinterpret_cast<float*>(in); });
#pragma unroll
      for (int i = 0; i < kSums; i += 2) {
        const float2 pair = unpack_pair<T>(__float_as_uint(sums[i]));
        sums[i] = pair.x, sums[i + 1] = pair.y;
      }
    } else {
      for_each<T, 1>(args_.residual, [&](T* in, int i) { sums[i] = __uint_as_float(in->bits); });
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[i] = unpack_pair<T>(__float_as_uint(sums[i])).x;
    }
  }

  // Unless flipped, a thread has only two biases, which it loads ahead.
  QK_DEVICE void load_bias() {
    if (!kFlipped && args_.bias) {
      for (int half = 0; half < 2; ++half) {
        const int row = tall_row_ + half * kApart;
        bias_[half] = row < part_.tall_rows ? bias(part_.first_column + row) : 0.0f;
      }
    }
  }

  QK_DEVICE void add_bias(float* sums) const {
    if (!args_.bias) return;
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const int wide = i % kStripSums / 4 * 8 + wide_row() + i % 2;
      sums[i] += kFlipped ? bias(min(part_.first_column + wide, args_.n - 1)) : bias_[i / 2 % 2];
    }
  }

  static QK_DEVICE void apply_swiglu(float* gates, const float* ups) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) gates[i] = swiglu(gates[i], ups[i]);
  }

  // Into an `out` of this type, which is T or float.
  template <class E>
  QK_DEVICE void store(const float* sums) const {
    if (has_whole_pairs<E>(args_.out)) {
      for_each<E, 2>(args_.out, [&](E* out, int i) { store_pair(out, sums[i], sums[i + 1]); });
    } else {
      for_each<E, 1>(args_.out, [&](E* out, int i) { *out = from_float<E>(sums[i]); });
    }
  }

 private:
  static QK_DEVICE int lane() { return threadIdx.x % kWarpSize; }
  static QK_DEVICE int wide_row() { return lane() % 4 * 2; }

  QK_DEVICE float bias(int column) const {
    return args_.fp32_bias ? static_cast<const float*>(args_.bias)[column]
                           : to_float(static_cast<const T*>(args_.bias)[column]);
  }

  static QK_DEVICE void store_pair(float* out, float first, float second) {
    *reinterpret_cast<float2*>(out) = {first, second};
  }

  static QK_DEVICE void store_pair(T* out, float first, float second) {
    *reinterpret_cast<uint32_t*>(out) = pack_pair<T>(first, second);
  }

  // Whether a thread's neighbouring elements are an aligned pair in this matrix.
  template <class E>
  QK_DEVICE bool has_whole_pairs(const Matrix& matrix) const {
    const int64_t first = reinterpret_cast<uintptr_t>(matrix.data) / sizeof(E);
    return kFlipped && ((first | matrix.stride | part_.first_column | part_.wide_rows) & 1) == 0;
  }

  // Calls f(address in `matrix`, index of the accumulator) for every kStep-th of this thread's
  // elements that exist.
  template <class E, int kStep, class F>
  QK_DEVICE void for_each(const Matrix& matrix, F f) const {
    const int64_t tall_stride = kFlipped ? matrix.stride : 1,
                  wide_stride = kFlipped ? 1 : matrix.stride;
    const int wide_rows = part_.wide_rows - wide_row();
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const int tall_row = tall_row_ + strip * 16;
      E* address = matrix.at<E>(part_.first_token, part_.first_column) + tall_row * tall_stride +
                   wide_row() * wide_stride;
#pragma unroll
      for (int octet = 0; octet < kWidth / 8; ++octet, address += 8 * wide_stride) {
#pragma unroll
        for (int i = 0; i < 4; i += kStep) {
          if (octet * 8 + i % 2 < wide_rows && tall_row + i / 2 * kApart < part_.tall_rows) {
            f(address + i % 2 * wide_stride + i / 2 * kApart * tall_stride,
              strip * kStripSums + octet * 4 + i);
          }
        }
      }
    }
  }

  const GemmArgs& args_;
  const Part part_;
  const int tall_row_;
  float bias_[2] = {};
};

}  // namespace qk
