// From packed weights to the steps of a Format, for one instruction set. A `Block` is made from a
// block's word, and unpacks runs of its codes.

// To the nearest value of T.
template <class T>
QK_INLINE Floats round_to(Floats values) {
  if constexpr (std::is_same_v<T, float>) {
    return values;
  } else if constexpr (std::is_same_v<T, BF16>) {
    const Ints bits = Ints(values);
    return Floats((bits + 0x7FFF + (bits >> 16 & 1)) & ~0xFFFF);
  } else {
    return round_to_f16(values);
  }
}

// Rounding would carry some NaNs into the sign.
QK_INLINE Floats splat_scale(float scale) { return splat(scale == scale ? scale : NAN); }

template <class Packed, class Format>
struct Block;

// It converts and multiplies each code.
template <class Format>
struct ScaledCodes {
  // In fp16's fields a code is 256 times too small.
  const Floats scale;

  QK_INLINE explicit ScaledCodes(uint32_t word) : scale(splat_scale(bit_cast<float>(word) * 256)) {}

  QK_INLINE void unpack(const char* codes, Floats* steps) const {
    QK_UNROLL
    for (int first = 0; first < kRun; first += 2 * kLanes) {
      // The top bit of the exponent holds a copy of the sign. Only NaN carries into it.
      const Shorts shifted = load_bytes(codes + first) << 7;
      const Shorts halves = shifted ^ ((shifted + 0x80) & 0x4000);
      const Floats low = widen_f16<0>(halves) * scale, high = widen_f16<1>(halves) * scale;
      if constexpr (Format::kStep == kLanes) {
        *steps++ = round_to<typename Format::Element>(low);
        *steps++ = round_to<typename Format::Element>(high);
      } else {
        *steps++ = Format::round_step(low, high);
      }
    }
  }
};

template <class Format>
struct Block<Fp8, Format> : ScaledCodes<Format> {
  QK_INLINE explicit Block(uint32_t word) : ScaledCodes<Format>(word) {}
};

#if QK_VECTOR_BITS == 512
// Converting is slow, and needless unless a value can leave bf16's normal range. Rounding does not
// depend on a normal code's exponent, so a value is the code's own bits, moved to bf16's fields,
// plus an amount that its fraction looks up. The other codes have a table of their own.
template <>
struct Block<Fp8, Paired> {
  const uint32_t word;
  Shorts of_normal, of_other;

  QK_INLINE explicit Block(uint32_t word) : word(word) {
    const Floats scale = splat(bit_cast<float>(word));
    const Floats fractions = __builtin_convertvector(lane_numbers() & 7, Floats);
    const Floats normal = (fractions + 8) * 0x1p-10f * scale;
    const Shorts own_bits = Shorts((lane_numbers() & 3) * 0x200020 + 0x100000);
    of_normal = Shorts(Paired::round_step(normal, normal)) - own_bits;
    // The upper half serves only NaN, whose own bits are 0x7F0. This makes them bf16's 0x7FF0.
    const Floats to_nan = splat(bit_cast<float>(0x7870u << 16));
    of_other = Shorts(Paired::round_step(fractions * 0x1p-9f * scale, to_nan)) - own_bits;
  }

  QK_INLINE void unpack(const char* codes, Floats* steps) const {
    constexpr uint32_t kLeastExponent = 11, kExponents = 234;
    if (__builtin_expect((word >> 23 & 0xFF) - kLeastExponent >= kExponents, false)) {
      return ScaledCodes<Paired>(word).unpack(codes, steps);
    }
    const Shorts own = load_bytes(codes), next = (own + 1) & 0x7F;  // NaN, then the subnormals
    const __mmask32 is_other = _mm512_cmple_epu16_mask(__m512i(next), _mm512_set1_epi16(8));
    const __m512i normal = _mm512_permutexvar_epi16(__m512i(own), __m512i(of_normal));
    const __m512i amount =
        _mm512_mask_permutexvar_epi16(normal, is_other, __m512i(own), __m512i(of_other));
    *steps = Floats((own << 4 & short(0x87F0)) + Shorts(amount));
  }
};
#endif

// It looks values up among the block's sixteen.
template <class Format>
struct Block<Int4, Format> {
  static constexpr int kValues = 16, kColumnsInANibble = 8;
  Floats table[kValues / kLanes];

  QK_INLINE explicit Block(uint32_t word) {
    // Each lane takes the word apart, which is quicker than doing so once and spreading the parts.
    const Ints words = Ints{} + int32_t(word), zero = words & int32_t(Int4::kZeroMask);
    const Ints levels = lane_numbers() - zero;
    if constexpr (Format::kStep == kLanes) {
      using T = typename Format::Element;
      const Floats scale = round_to<T>(splat_scale(Int4::scale(word)));
      QK_UNROLL
      for (int i = 0; i < kValues / kLanes; ++i) {
        table[i] = round_to<T>(__builtin_convertvector(levels + i * kLanes, Floats) * scale);
      }
    } else {
      const Floats exact = Floats(words & ~int32_t(Int4::kZeroMask));
      const Floats scale = Floats(Ints(Format::round_step(exact, exact)) << 16);
      const Floats values = __builtin_convertvector(levels, Floats) * scale;
      table[0] = Format::round_step(values, values);
    }
  }

  // A shuffle reads only the low bits of its indices.
  QK_INLINE void unpack(const char* codes, Floats* steps) const {
#if QK_VECTOR_BITS == 512
    const __m512i run = _mm512_maskz_broadcast_i32x4(kAllLanes, load_as<__m128i>(codes));
    if constexpr (Format::kStep == kRun) {
      const Ints shifts = lane_numbers() & ~3;  // of a pair of columns
      *steps = Floats(__builtin_shuffle(Shorts(table[0]), Shorts(Ints(run) >> shifts)));
    } else {
      const Ints values = Ints(_mm512_maskz_cvtepu16_epi32(kAllLanes, load_as<__m256i>(&run)));
      const Ints shifts = lane_numbers() / kColumnsInANibble * 4;
      steps[0] = __builtin_shuffle(table[0], values >> shifts);
      steps[1] = __builtin_shuffle(table[0], values >> (shifts + 8));
    }
#elif QK_VECTOR_BITS == 256
    const Ints values = Ints(_mm256_cvtepu16_epi32(load_as<__m128i>(codes)));
    QK_UNROLL
    for (int nibble = 0; nibble < 4; ++nibble) {
      const __m256i index = __m256i(values >> 4 * nibble);
      steps[nibble] = _mm256_blendv_ps(_mm256_permutevar8x32_ps(table[0], index),
                                       _mm256_permutevar8x32_ps(table[1], index),
                                       Floats(values << (28 - 4 * nibble)));
    }
#else
    for (int column = 0; column < kRun; ++column) {
      const int value = load_as<uint16_t>(codes + column % kColumnsInANibble * 2);
      const int code = value >> column / kColumnsInANibble * 4 & 15;
      steps[column / kLanes][column % kLanes] = table[code / kLanes][code % kLanes];
    }
#endif
  }
};

// Columns `first` to `end` of a row, in whole runs. Meanwhile it fetches the same of the next row.
template <class Packed, class Format>
QK_CALL void unpack_row(const GemmArgs& args, int index, int64_t row, int first, int end,
                        Floats* steps) {
  constexpr int kRunBytes = kRun * Packed::kBits / 8, kRunSteps = kRun / Format::kStep;
  const char* codes = args.b[index].at<char>(row, first / kRun * kRunBytes);
  const uint32_t* words = args.scales[index].of_row<Packed>(row);
  const int64_t stride = args.b[index].stride;
  const int shift = args.block_shift, whole_end = Packed::kHasWholeRuns ? end : end - kRun + 1;
  __builtin_prefetch(args.scales[index].of_row<Packed>(row + 2));
  int column = first;
  while (column < whole_end) {
    const Block<Packed, Format> block(words[column >> shift]);
    const int64_t stop = std::min<int64_t>(whole_end, int64_t((column >> shift) + 1) << shift);
    for (; column < stop; column += kRun, codes += kRunBytes, steps += kRunSteps) {
      __builtin_prefetch(codes + stride);
      block.unpack(codes, steps);
    }
  }
  if (column >= end) return;
  char padded[kRunBytes] = {};
  std::copy_n(codes, (end - column) * Packed::kBits / 8, padded);
  Block<Packed, Format>(words[column >> shift]).unpack(padded, steps);
}
