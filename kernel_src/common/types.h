// Element types and small helpers that host and device code share.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>

#ifdef __CUDACC__
#define QK_HOST_DEVICE __host__ __device__ __forceinline__
#define QK_DEVICE __device__ __forceinline__
#define QK_DEVICE_CALL inline __device__ __noinline__
#else
#define QK_HOST_DEVICE inline __attribute__((always_inline))
#endif

namespace qk {

enum class DType : uint8_t {
  kF16,
  kBF16,
  kF32,
  kF64,
  kI8,
  kI16,
  kI32,
  kI64,
  kU8,
  kU16,
  kU32,
  kU64
};

// The 16-bit formats are storage only: arithmetic is in fp32.
struct F16 {
  uint16_t bits;
};
struct BF16 {
  uint16_t bits;
};

// The widest access that a GPU thread can make.
constexpr int kVectorBytes = 16;

template <class To, class From>
QK_HOST_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T>
QK_HOST_DEVICE constexpr T ceil_div(T value, int64_t divisor) {
  return (value + T(divisor) - 1) / T(divisor);
}

template <class T>
QK_HOST_DEVICE constexpr T round_up(T value, int64_t multiple) {
  return ceil_div(value, multiple) * T(multiple);
}

// Divides numbers from 0 to 2^31 - 1 by multiplying. A GPU takes over a hundred cycles otherwise.
struct Divisor {
  int value = 1;
  int shift = 31;
  uint32_t reciprocal = 1u << 31;  // 2^shift / value, rounded up

  Divisor() = default;
  QK_HOST_DEVICE constexpr explicit Divisor(int divisor) : value(divisor) {
    while ((int64_t(1) << (shift - 31)) < value) ++shift;
    reciprocal = uint32_t(ceil_div(uint64_t(1) << shift, value));
  }

  friend QK_HOST_DEVICE int operator/(int number, const Divisor& divisor) {
    return int(uint64_t(uint32_t(number)) * divisor.reciprocal >> divisor.shift);
  }
};

inline bool is_vector_aligned(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % kVectorBytes == 0;
}

constexpr bool is_half(DType dtype) { return dtype == DType::kF16 || dtype == DType::kBF16; }
constexpr bool is_float(DType dtype) { return is_half(dtype) || dtype == DType::kF32; }
constexpr bool is_integer(DType dtype) { return !is_float(dtype) && dtype != DType::kF64; }

// Calls f with a value of the element type that `dtype`, fp16 or bf16, names.
template <class F>
void dispatch_half(DType dtype, F&& f) {
  if (!is_half(dtype)) throw std::logic_error("qwen3-kernels has no kernel for this dtype");
  dtype == DType::kF16 ? f(F16{}) : f(BF16{});
}

// The same for fp16, bf16 or fp32.
template <class F>
void dispatch_float(DType dtype, F&& f) {
  dtype == DType::kF32 ? f(float{}) : dispatch_half(dtype, f);
}

}  // namespace qk
