// How operands become vectors; part of product.h. A format says how much of K a step covers, loads
// that much of a token or of a weight's row, and multiplies the two.

// Values become fp32 as they are loaded.
template <class T>
struct Widened {
  using Element = T;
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
  static constexpr int kStep = 2 * kLanes;

  static QK_INLINE Floats load_step(const BF16* source) { return load_as<Floats>(source); }
  static QK_INLINE Floats accumulate(Floats a, Floats b, Floats sums) {
    return multiply_add_pairs(a, b, sums);
  }
};
#endif

// A row's last step, where K leaves only `count` elements for it.
template <class Format>
QK_INLINE Floats load_short_step(const typename Format::Element* source, int count) {
  typename Format::Element padded[Format::kStep] = {};
  memcpy(padded, source, count * sizeof *source);
  return Format::load_step(padded);
}
