// From packed weights in shared memory to mma's operand, in registers.
#pragma once

#include "common/ptx/copy.cuh"
#include "common/ptx/math.cuh"
#include "common/vector.cuh"
#include "common/warp.cuh"
#include "gemm/formats.h"

namespace qk {

// A lane's four codes among 16 columns of a row: see ptx::mma. `load` takes the row's address, and
// which 16. `pair` gives the values of b0 or b1, given the block's word.
template <class Format>
struct Codes;

template <>
struct Codes<Fp8> {
  uint32_t pairs[2];

  QK_DEVICE void load(uint32_t row, int slice) {
    const uint32_t own = row + slice * 16 + lane_index() % 4 * 2;
    pairs[0] = ptx::load_halfword(own), pairs[1] = ptx::load_halfword(own + 8);
  }

  QK_DEVICE float2 pair(int which, uint32_t word) const {
    const float2 codes = ptx::widen_e4m3(pairs[which]);
    return {__fmul_rn(codes.x, __uint_as_float(word)), __fmul_rn(codes.y, __uint_as_float(word))};
  }
};

template <>
struct Codes<Int4> {
  uint32_t nibbles;

  QK_DEVICE void load(uint32_t row, int slice) {
    nibbles =
        ptx::load_word(row + slice / 2 * kVectorBytes + lane_index() % 4 * 4) >> slice % 2 * 8;
  }

  QK_DEVICE float2 pair(int which, uint32_t word) const {
    // An integer in the low bits of 2^23 adds itself to it, which is faster than converting.
    constexpr uint32_t kTwoTo23 = 0x4B000000;
    const float zero = __uint_as_float(kTwoTo23 | Int4::zero(word));
    const auto value = [&](int shift) {
      return __fmul_rn(__uint_as_float(kTwoTo23 | (nibbles >> shift & 15)) - zero,
                       Int4::scale(word));
    };
    return {value(which * 4), value(which * 4 + 16)};
  }
};

}  // namespace qk
