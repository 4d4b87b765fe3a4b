// How operands become vectors. A format says how many elements a step covers, loads that many, and
// multiplies two such steps. `Packed` is the format of steps that were loaded and stored again.

// Values become fp32 as they are loaded.
template <class T>
struct Widened {
  using Element = T;
  using Packed = Widened<float>;
  static constexpr bool kConverts = !std::is_same_v<T, float>;
  static constexpr int kStep = kLanes;

  static QK_INLINE Floats load_step(const T* source) { return load(source); }
  static QK_INLINE Floats accumulate(Floats a, Floats b, Floats sums) {
    return multiply_add(a, b, sums);
  }
};

#if QK_VECTOR_BITS == 512
// Values stay bf16, two to a lane.
struct Paired {
  using Element = BF16;
  using Packed = Paired;
  static constexpr bool kConverts = false;
  static constexpr int kStep = 2 * kLanes;

  static QK_INLINE Floats load_step(const BF16* source) { return load_as<Floats>(source); }
  static QK_INLINE Floats round_step(Floats low, Floats high) {
    return Floats(_mm512_cvtne2ps_pbh(high, low));
  }
  static QK_INLINE Floats accumulate(Floats a, Floats b, Floats sums) {
    return multiply_add_pairs(a, b, sums);
  }
};
#endif

// Loads a row's steps into vectors that lie `stride` apart. Zeros fill the last one.
template <class Format>
QK_CALL void pack_row(const typename Format::Element* row, int length, Floats* target,
                      int stride = 1) {
  for (; length >= Format::kStep; length -= Format::kStep, row += Format::kStep, target += stride) {
    *target = Format::load_step(row);
  }
  if (length == 0) return;
  typename Format::Element padded[Format::kStep] = {};
  std::copy_n(row, length, padded);
  *target = Format::load_step(padded);
}

// Calls f with the fastest format that this processor has for `dtype`.
template <class F>
void dispatch_format(DType dtype, const F& f) {
#if QK_VECTOR_BITS == 512
  if (dtype == DType::kBF16 && cpu_isa() == Isa::kAvx512Bf16) return f(Paired{});
#endif
  dispatch_float(dtype, [&](auto type) { f(Widened<decltype(type)>{}); });
}

// Calls f with `count`, which is from 1 to kMost, as a constant.
template <int kMost, class F>
QK_INLINE void dispatch_count(int count, const F& f) {
  if (count == kMost) return f(std::integral_constant<int, kMost>{});
  if constexpr (kMost > 1) dispatch_count<kMost - 1>(count, f);
}
