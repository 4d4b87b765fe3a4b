// Eight-lane vectors for the CPU kernels, in the compiler's portable vector types.
#pragma once

#include "common/types.h"

// Vectors pass by value only between functions that are inlined, so their ABI does not matter.
#pragma GCC diagnostic ignored "-Wpsabi"

// Marks a function to be compiled once per instruction set and chosen at load time. No clone has
// fused multiply-add, so all of them give the same bits.
#if defined(__x86_64__)
#define QK_CPU_CLONES __attribute__((target_clones("avx2", "default"), flatten))
#else
#define QK_CPU_CLONES __attribute__((flatten))
#endif

namespace qk::simd {

constexpr int kLanes = 8;
using Floats = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Words = uint32_t __attribute__((vector_size(kLanes * 4)));
using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));

QK_HOST_DEVICE Words load_halves(const void* source) {
  Halves h;
  memcpy(&h, source, sizeof h);
  return Words{h[0], h[1], h[2], h[3], h[4], h[5], h[6], h[7]};
}

QK_HOST_DEVICE void store_halves(void* target, const Words& words) {
  const Halves halves = __builtin_convertvector(words, Halves);
  memcpy(target, &halves, sizeof halves);
}

QK_HOST_DEVICE Floats load(const float* source) {
  Floats values;
  memcpy(&values, source, sizeof values);
  return values;
}

QK_HOST_DEVICE Floats load(const BF16* source) { return Floats(load_halves(source) << 16); }

QK_HOST_DEVICE Floats load(const F16* source) {
  const Words half = load_halves(source);
  const Ints magnitude = Ints(half & 0x7FFF);
  const Ints subnormal = Ints(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Ints normal = (magnitude << 13) + ((127 - 15) << 23);
  const Ints finite = magnitude < 0x0400 ? subnormal : normal;
  return Floats(Words(magnitude >= 0x7C00 ? normal | 0x7F800000 : finite) | (half & 0x8000) << 16);
}

QK_HOST_DEVICE void store(float* target, const Floats& values) {
  memcpy(target, &values, sizeof values);
}

// The stores of 16-bit formats round to nearest, ties to even.
QK_HOST_DEVICE void store(BF16* target, const Floats& values) {
  const Words bits = Words(values);
  const Words rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  store_halves(target, values == values ? rounded : Words{} + 0x7FC0);
}

QK_HOST_DEVICE void store(F16* target, const Floats& values) {
  const Ints magnitude = Ints(values) & 0x7FFFFFFF;
  // Adding 0.5 leaves a small value's multiples of 2^-24 in the low bits of the sum.
  const Ints subnormal = Ints(Floats(magnitude) + 0.5f) - 0x3F000000;
  const Ints normal = (magnitude - ((127 - 15) << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  Ints half = magnitude < ((127 - 14) << 23) ? subnormal : normal;
  half = half > 0x7C00 ? Ints{} + 0x7C00 : half;
  half = values == values ? half : Ints{} + 0x7E00;
  store_halves(target, Words(half) | (Words(values) >> 16 & 0x8000));
}

// The first `count` lanes; the others read as zero.
template <class T>
QK_HOST_DEVICE Floats load(const T* source, int64_t count) {
  if (count >= kLanes) return load(source);
  T padded[kLanes] = {};
  memcpy(padded, source, count * sizeof(T));
  return load(padded);
}

template <class T>
QK_HOST_DEVICE void store(T* target, const Floats& values, int64_t count) {
  if (count >= kLanes) return store(target, values);
  T padded[kLanes];
  store(padded, values);
  memcpy(target, padded, count * sizeof(T));
}

}  // namespace qk::simd
