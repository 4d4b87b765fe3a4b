// Single-instruction arithmetic that CUDA C++ has no spelling for.
#pragma once

#include "common/vector.cuh"

namespace qk::ptx {

// The larger value, or NaN if either is NaN.
QK_DEVICE float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// Both treat subnormal numbers as zero.
QK_DEVICE float log2(float value) {
  float result;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

QK_DEVICE float exp2(float value) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

// (value & mask) | bits. Given two constants, the compiler would make two instructions of it.
QK_DEVICE uint32_t and_or(uint32_t value, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}

// The e4m3 codes in the two low bytes.
QK_DEVICE float2 widen_e4m3(uint32_t codes) {
#if __CUDA_ARCH__ >= 890
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(uint16_t(codes)));
  return unpack_pair<F16>(halves);
#else
  // In fp16's fields a code is 256 times too small. Only NaN carries into the exponent's top bit.
  const uint32_t high = __byte_perm(codes, 0, 0x1404), sizes = (high & 0x7F007F00) >> 1;
  const float2 small =
      unpack_pair<F16>((high & 0x80008000) | sizes | ((sizes + 0x00800080) & 0x40004000));
  return {small.x * 256, small.y * 256};
#endif
}

}  // namespace qk::ptx
