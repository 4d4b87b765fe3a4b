// Single-instruction arithmetic that CUDA C++ has no spelling for.
#pragma once

#include "common/types.h"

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

}  // namespace qk::ptx
