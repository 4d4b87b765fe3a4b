// The widest vectors of one instruction set. Only each_isa.h includes this, once for each.

constexpr int kLanes = QK_VECTOR_BITS / 32;
using Floats = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Shorts = int16_t __attribute__((vector_size(kLanes * 4)));
using Quad = float __attribute__((vector_size(16)));

template <class Vector>
QK_INLINE Vector load_as(const void* source) {
  Vector vector;
  memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class Vector>
QK_INLINE void store_as(void* target, Vector vector) {
  memcpy(target, &vector, sizeof vector);
}

// Room for some vectors, not cleared.
class Scratch {
  struct alignas(sizeof(Floats)) Slot {
    float lanes[kLanes];
  };
  std::unique_ptr<Slot[]> slots;

 public:
  explicit Scratch(int64_t vectors) : slots(new Slot[vectors]) {}
  Floats* data() const { return reinterpret_cast<Floats*>(slots.get()); }
};

QK_INLINE Floats splat(float value) { return value - Floats{}; }

QK_INLINE Floats load(const float* source) { return load_as<Floats>(source); }

// multiply_add(a, b, c) is a b + c. Left to itself, the compiler might fuse it in one loop and not
// in another. sum_each(a, b, c, d) sums the lanes of each argument, all four in the same order.
// load_bytes extends their signs, and widen_f16<0> or <1> takes the fp16 values in one half.
#if QK_VECTOR_BITS == 512

constexpr int kRegisters = 32;
// GCC 12 warns of an unset operand inside the unmasked forms.
constexpr __mmask16 kAllLanes = 0xFFFF;

QK_INLINE Floats load(const F16* source) {
  return _mm512_maskz_cvtph_ps(kAllLanes, load_as<__m256i>(source));
}

QK_INLINE Floats load(const BF16* source) {
  return Floats(Ints(_mm512_maskz_cvtepu16_epi32(kAllLanes, load_as<__m256i>(source))) << 16);
}

QK_INLINE Shorts load_bytes(const char* source) {
  return Shorts(_mm512_cvtepi8_epi16(load_as<__m256i>(source)));
}

template <int kHalf>
QK_INLINE Floats widen_f16(Shorts values) {
  return _mm512_maskz_cvtph_ps(kAllLanes,
                               _mm512_maskz_extracti64x4_epi64(0xF, __m512i(values), kHalf));
}

QK_INLINE Floats round_to_f16(Floats values) {
  const __m256i halves = _mm512_maskz_cvtps_ph(kAllLanes, values, _MM_FROUND_TO_NEAREST_INT);
  return _mm512_maskz_cvtph_ps(kAllLanes, halves);
}

QK_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

// The same for lanes of `a` and `b` that hold two bf16 each. Subnormal numbers count as zero.
QK_INLINE Floats multiply_add_pairs(Floats a, Floats b, Floats c) {
  return _mm512_dpbf16_ps(c, __m512bh(a), __m512bh(b));
}

template <int kOrder>
QK_INLINE Floats shuffle_quads(Floats a, Floats b) {
  return _mm512_maskz_shuffle_ps(kAllLanes, a, b, kOrder);
}

QK_INLINE Quad add_quads(Floats v) {
  const auto half = __builtin_shufflevector(v, v, 0, 1, 2, 3, 4, 5, 6, 7) +
                    __builtin_shufflevector(v, v, 8, 9, 10, 11, 12, 13, 14, 15);
  return __builtin_shufflevector(half, half, 0, 1, 2, 3) +
         __builtin_shufflevector(half, half, 4, 5, 6, 7);
}

#elif QK_VECTOR_BITS == 256

constexpr int kRegisters = 16;

QK_INLINE Floats load(const F16* source) { return _mm256_cvtph_ps(load_as<__m128i>(source)); }

QK_INLINE Floats load(const BF16* source) {
  return Floats(Ints(_mm256_cvtepu16_epi32(load_as<__m128i>(source))) << 16);
}

QK_INLINE Shorts load_bytes(const char* source) {
  return Shorts(_mm256_cvtepi8_epi16(load_as<__m128i>(source)));
}

template <int kHalf>
QK_INLINE Floats widen_f16(Shorts values) {
  return _mm256_cvtph_ps(_mm256_extracti128_si256(__m256i(values), kHalf));
}

QK_INLINE Floats round_to_f16(Floats values) {
  return _mm256_cvtph_ps(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

QK_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

template <int kOrder>
QK_INLINE Floats shuffle_quads(Floats a, Floats b) {
  return _mm256_shuffle_ps(a, b, kOrder);
}

QK_INLINE Quad add_quads(Floats v) {
  return __builtin_shufflevector(v, v, 0, 1, 2, 3) + __builtin_shufflevector(v, v, 4, 5, 6, 7);
}

#else

QK_INLINE Ints load_halves(const void* source) {
  using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));
  return __builtin_convertvector(load_as<Halves>(source), Ints);
}

QK_INLINE Floats load(const BF16* source) { return Floats(load_halves(source) << 16); }

#ifdef __aarch64__
constexpr int kRegisters = 32;

QK_INLINE Floats load(const F16* source) { return vcvt_f32_f16(load_as<float16x4_t>(source)); }

QK_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
#else
constexpr int kRegisters = 16;

QK_INLINE Floats load(const F16* source) {
  const simd::Floats wide = simd::load(source, kLanes);
  return load_as<Floats>(&wide);
}

QK_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
#endif

QK_INLINE Shorts load_bytes(const char* source) {
  using Bytes = int8_t __attribute__((vector_size(kLanes * 2)));
  return __builtin_convertvector(load_as<Bytes>(source), Shorts);
}

template <int kHalf>
QK_INLINE Floats widen_f16(Shorts values) {
  F16 halves[2 * kLanes];
  store_as(halves, values);
  return load(halves + kHalf * kLanes);
}

QK_INLINE Floats round_to_f16(Floats values) {
  F16 halves[simd::kLanes];
  simd::store(halves, simd::Floats{values[0], values[1], values[2], values[3]});
  return load(halves);
}

template <int kOrder>
QK_INLINE Floats shuffle_quads(Floats a, Floats b) {
  return __builtin_shufflevector(a, b, kOrder & 3, kOrder >> 2 & 3, 4 + (kOrder >> 4 & 3),
                                 4 + (kOrder >> 6));
}

QK_INLINE Quad add_quads(Floats v) { return v; }

#endif

// In each four lanes: a0 + a1, a2 + a3, b0 + b1, b2 + b3.
QK_INLINE Floats add_neighbours(Floats a, Floats b) {
  constexpr int kEven = 0b10'00'10'00, kOdd = 0b11'01'11'01;
  return shuffle_quads<kEven>(a, b) + shuffle_quads<kOdd>(a, b);
}

QK_INLINE Quad sum_each(Floats a, Floats b, Floats c, Floats d) {
  return add_quads(add_neighbours(add_neighbours(a, b), add_neighbours(c, d)));
}

QK_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_as<Ints>(kNumbers);
}

QK_INLINE float max_lane(Floats v) {
  QK_UNROLL
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    const Floats other = __builtin_shuffle(v, lane_numbers() ^ distance);
    v = other > v ? other : v;
  }
  return v[0];
}

// e^x to two units in the last place, for x <= 0. It is 0 below -87, and NaN for NaN.
QK_INLINE Floats exp_of_negative(Floats x) {
  // Adding this rounds to an integer, and leaves that integer plus fp32's bias in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  constexpr float kLog2E = 1.44269504f, kLn2High = 0x1.62e4p-1f, kLn2Low = 1.42860682e-6f;
  const Floats shifted = multiply_add(x, splat(kLog2E), splat(kRounder));
  const Floats twos = shifted - kRounder;
  const Floats rest = multiply_add(twos, splat(-kLn2Low), multiply_add(twos, splat(-kLn2High), x));
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
  Floats series = splat(1.f / 5040);
  QK_UNROLL
  for (const float term : kTaylor) series = multiply_add(series, rest, splat(term));
  return x < -87.f ? Floats{} : series * Floats(Ints(shifted) << 23);
}
