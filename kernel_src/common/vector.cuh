// Sixteen-byte vectors of elements in a GPU thread's registers, and rounding from fp32.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/convert.h"

namespace qk {

// Two values rounded to a 16-bit format, the first in the low half.
template <class T>
QK_DEVICE uint32_t pack_pair(float low, float high) {
  if constexpr (std::is_same_v<T, F16>) {
    return bit_cast<uint32_t>(__half2_raw(__floats2half2_rn(low, high)));
  } else {
    return bit_cast<uint32_t>(__nv_bfloat162_raw(__floats2bfloat162_rn(low, high)));
  }
}

template <class T>
QK_DEVICE float2 unpack_pair(uint32_t pair) {
  if constexpr (std::is_same_v<T, F16>) {
    return __half22float2(__half2(bit_cast<__half2_raw>(pair)));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000u)};
  }
}

template <class T>
QK_DEVICE T from_float(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    return T{uint16_t(pack_pair<T>(value, 0.0f))};
  }
}

template <class T>
constexpr int kVectorLength = kVectorBytes / sizeof(T);

// N elements in whole vectors. Index it with constants only, so that it stays in registers.
template <class T, int N = kVectorLength<T>>
struct Vector {
  static constexpr int kWords = N * sizeof(T) / 4;
  static_assert(kWords % 4 == 0);
  uint32_t word[kWords];

  static QK_DEVICE Vector load(const T* source) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      const uint4 part = reinterpret_cast<const uint4*>(source)[i / 4];
      vector.word[i] = part.x, vector.word[i + 1] = part.y;
      vector.word[i + 2] = part.z, vector.word[i + 3] = part.w;
    }
    return vector;
  }

  QK_DEVICE void store(T* target) const {
    static_assert(kWords == 4);
    *reinterpret_cast<uint4*>(target) = {word[0], word[1], word[2], word[3]};
  }

  QK_DEVICE float operator[](int i) const {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(word[i]);
    } else {
      const float2 pair = unpack_pair<T>(word[i / 2]);
      return i % 2 ? pair.y : pair.x;
    }
  }

  // The vector whose element i is element(i), rounded.
  template <class F>
  static QK_DEVICE Vector of(F element) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(T) == 4) {
        vector.word[i] = __float_as_uint(element(i));
      } else {
        vector.word[i] = pack_pair<T>(element(2 * i), element(2 * i + 1));
      }
    }
    return vector;
  }
};

}  // namespace qk
