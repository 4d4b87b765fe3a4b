// The formats of weights. A packed weight is rows of codes, and a word for each block of them. Its
// values are a code times a scale, rounded once to the tokens' dtype, as `dequantize` does.
#pragma once

#include "common/types.h"

namespace qk {

enum class WeightFormat : uint8_t { kPlain, kFp8, kInt4 };

// A block of packed weights spans at least this many columns.
constexpr int kRunShift = 5, kRun = 1 << kRunShift;

// On a GPU, in the tokens' own 16 bits.
struct Plain {
  static constexpr int kBits = 16;
};

// A code is e4m3, and a word is the scale of 128 rows.
struct Fp8 {
  static constexpr int kBits = 8, kRowShift = 7;
  static constexpr bool kHasWholeRuns = false;
};

// A run of 32 codes is eight 16-bit values, and nibble i of value j is column 8i + j. So one shift
// and mask gives neighbouring columns. A word is a row's scale, with its zero point in the low
// bits. The scale is first rounded to the tokens' dtype, in which two values unpack at once.
struct Int4 {
  static constexpr int kBits = 4, kRowShift = 0;
  static constexpr bool kHasWholeRuns = true;  // a row's last is filled up
  static constexpr uint32_t kZeroMask = 31;

  static QK_HOST_DEVICE float scale(uint32_t word) { return bit_cast<float>(word & ~kZeroMask); }
  static QK_HOST_DEVICE uint32_t zero(uint32_t word) { return word & kZeroMask; }
};

// Calls f with a value of the type that a packed `format` names.
template <class F>
void dispatch_packed(WeightFormat format, F&& f) {
  format == WeightFormat::kFp8 ? f(Fp8{}) : f(Int4{});
}

constexpr int count_bits(WeightFormat format) {
  return format == WeightFormat::kPlain ? Plain::kBits
         : format == WeightFormat::kFp8 ? Fp8::kBits
                                        : Int4::kBits;
}

constexpr WeightFormat format_of(int bits) {
  return bits == Fp8::kBits    ? WeightFormat::kFp8
         : bits == Int4::kBits ? WeightFormat::kInt4
                               : WeightFormat::kPlain;
}

struct Scales {
  const uint32_t* words = nullptr;
  int64_t stride = 0;
  int first_row = 0;  // of the weight, where it starts inside a block

  template <class Format>
  QK_HOST_DEVICE const uint32_t* of_row(int64_t row) const {
    return words + ((first_row + row) >> Format::kRowShift) * stride;
  }
};

}  // namespace qk
