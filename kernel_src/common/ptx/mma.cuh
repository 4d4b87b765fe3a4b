// The warp-wide matrix instruction of sm_80 and later.
#pragma once

#include <type_traits>

#include "common/types.h"

namespace qk::ptx {

// d[16x8] += a[16x16] b[16x8]. With g = lane / 4 and c = lane % 4, a word holds the pair
// k = 2c, 2c + 1 (a0, a1, b0) or the pair eight further on (a2, a3, b1), of row g (a0, a2), row
// g + 8 (a1, a3) or column g (b). d holds columns 2c and 2c + 1 of row g, then of row g + 8.
template <class T>
QK_DEVICE void mma(float (&d)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
                   uint32_t b1) {
#define QK_MMA(TYPE)                                               \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])             \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, F16>) {
    QK_MMA("f16");
  } else {
    QK_MMA("bf16");
  }
#undef QK_MMA
}

}  // namespace qk::ptx
