// From the codes of packed weights to mma's operand, in registers.
#pragma once

#include "common/ptx/math.cuh"
#include "common/vector.cuh"
#include "gemm/formats.h"

namespace qk {

// Made from a block's word, it turns two codes into a register of mma's operand.
template <class T, class Format>
struct Unpacker;

template <class T>
struct Unpacker<T, Fp8> {
  uint32_t word;

  // The codes are the two low bytes.
  QK_DEVICE uint32_t operator()(uint32_t codes) const {
    const float2 pair = ptx::widen_e4m3(codes);
    const float scale = __uint_as_float(word);
    return pack_pair<T>(__fmul_rn(pair.x, scale), __fmul_rn(pair.y, scale));
  }
};

template <class T>
struct Unpacker<T, Int4> {
  // An integer in the low bits of this power of two adds itself to it, so none is converted.
  static constexpr uint32_t kBase = std::is_same_v<T, F16> ? 0x64006400 : 0x43004300;
  uint32_t zeros, scales;

  Unpacker() = default;
  QK_DEVICE explicit Unpacker(uint32_t word)
      : zeros(Int4::zero(word) * 0x10001 + kBase),
        scales(pack_pair<T>(Int4::scale(word), Int4::scale(word))) {}

  // The codes are the low nibbles of the two halves.
  QK_DEVICE uint32_t operator()(uint32_t codes) const {
    using Pair = std::conditional_t<std::is_same_v<T, F16>, __half2, __nv_bfloat162>;
    using Raw = std::conditional_t<std::is_same_v<T, F16>, __half2_raw, __nv_bfloat162_raw>;
    const auto pair = [](uint32_t bits) { return Pair(bit_cast<Raw>(bits)); };
    const Pair levels = __hsub2(pair(ptx::and_or(codes, 0x000F000F, kBase)), pair(zeros));
    return bit_cast<uint32_t>(Raw(__hmul2(levels, pair(scales))));
  }
};

}  // namespace qk
