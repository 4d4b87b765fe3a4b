// One row's parameters, and what top-k, top-p and min-p mean. The CPU and the GPU share all of it.
#pragma once

#include "common/convert.h"
#include "sampling/race.h"
#include "sampling/sampling.h"

namespace qk::sampling {

QK_HOST_DEVICE bool is_temperature(double value) { return value >= 0 && value <= FLT_MAX; }
QK_HOST_DEVICE bool is_fraction(double value) { return value >= 0 && value <= 1; }
QK_HOST_DEVICE bool is_whole(double value) { return value - trunc(value) == 0; }

// An element of an array of any real type.
struct Number {
  double real;
  int64_t whole;
  bool is_whole;
};

// Not inlined on a GPU, where one thread runs it a few times and it is long.
#ifdef __CUDACC__
__host__ __device__ __noinline__
#endif
    inline Number load_number(const void* data, int64_t index, DType dtype) {
  const auto at = [&](auto type) { return static_cast<const decltype(type)*>(data)[index]; };
  const auto integer = [&](auto type) { return Number{double(at(type)), int64_t(at(type)), true}; };
  const auto real = [](double value) {
    const bool fits = is_whole(value) && fabs(value) < 0x1p63;
    return Number{value, fits ? int64_t(value) : 0, fits};
  };
  switch (dtype) {
    case DType::kI8:
      return integer(int8_t{});
    case DType::kI16:
      return integer(int16_t{});
    case DType::kI32:
      return integer(int32_t{});
    case DType::kI64:
      return integer(int64_t{});
    case DType::kU8:
      return integer(uint8_t{});
    case DType::kU16:
      return integer(uint16_t{});
    case DType::kU32:
      return integer(uint32_t{});
    case DType::kU64:
      return integer(uint64_t{});
    case DType::kF16:
      return real(to_float(at(F16{})));
    case DType::kBF16:
      return real(to_float(at(BF16{})));
    case DType::kF32:
      return real(at(float{}));
    default:
      return real(at(double{}));
  }
}

QK_HOST_DEVICE double read(const PerRow<double>& parameter, int64_t row) {
  if (!parameter.data) return parameter.constant;
  return load_number(parameter.data, row * parameter.stride, parameter.dtype).real;
}

QK_HOST_DEVICE int64_t read(const PerRow<int64_t>& parameter, int64_t row, bool& valid) {
  if (!parameter.data) return parameter.constant;
  const Number number = load_number(parameter.data, row * parameter.stride, parameter.dtype);
  valid = valid && number.is_whole;
  return number.whole;
}

struct Rule {
  bool valid;
  float temperature;  // positive: a temperature of 0 becomes top_k = 1
  int top_k;          // 0 for none
  float top_p;
  float min_p;
  Noise noise;
};

QK_HOST_DEVICE Rule rule_for(const SamplingArgs& args, int64_t row) {
  bool valid = true;
  const double temperature = read(args.temperature, row);
  const double top_k = read(args.top_k, row);
  const double top_p = read(args.top_p, row);
  const double min_p = read(args.min_p, row);
  const Noise noise(read(args.seed, row, valid), read(args.offset, row, valid));
  valid = valid && is_temperature(temperature) && is_whole(top_k) && is_fraction(top_p) &&
          is_fraction(min_p);
  if (!valid || temperature == 0) return {valid, 1, 1, 1, 0, noise};
  // Within these bounds no product with the temperature or its inverse overflows.
  const float bounded = fminf(fmaxf(float(temperature), 0x1p-100f), 0x1p96f);
  const int k = top_k > 0 && top_k < args.vocabulary ? int(top_k) : 0;
  return {true, bounded, k, float(top_p), float(min_p), noise};
}

// The unnormalised probabilities of a row of logits, as integers: their sums do not depend on the
// order of the terms. The best token has 2^36, which loses about 1e-6 of a Qwen3 row at worst.
class Masses {
 public:
  static constexpr float kBest = 0x1p36f;

  QK_HOST_DEVICE Masses(float best, float temperature)
      : best_(best), per_logit_(1 / (temperature * kLn2)) {}

  QK_HOST_DEVICE uint64_t operator()(float logit) const {
#ifdef __CUDA_ARCH__
    return __float2ull_rn(ptx::exp2((logit - best_) * per_logit_) * kBest);
#else
    return uint64_t(int64_t(double(std::exp2((logit - best_) * per_logit_) * kBest) + 0.5));
#endif
  }

  // Keeps the tokens with at least 2^log2_ratio of the best one's probability.
  QK_HOST_DEVICE Key floor_at(float log2_ratio) const {
    const float gap = log2_ratio / per_logit_, least = best_ + gap;
    // Large logits lie far apart, and the nearest one may be well short of the ratio.
    return floor_of(least - best_ < gap ? next_above(least) : least);
  }

  // Tokens below this have no mass, so top-p never keeps them.
  QK_HOST_DEVICE Key floor() const { return floor_at(-38); }

  QK_HOST_DEVICE float logprob(float logit, uint64_t total) const {
    return (logit - best_) * per_logit_ * kLn2 - logf(float(total) / kBest);
  }

 private:
  float best_;
  float per_logit_;
};

QK_HOST_DEVICE Key min_p_floor(const Rule& rule, const Masses& masses) {
  return rule.min_p > 0 ? masses.floor_at(log2f(rule.min_p)) : 0;
}

// Top-p keeps a token while the mass ranked before it is less than this. Rounding top_p to fp32
// may have raised it; undoing that lets 0.8 keep four of five equal tokens.
QK_HOST_DEVICE uint64_t top_p_target(float top_p, uint64_t total) {
  return higher(1, uint64_t(ceil(double(top_p) * (1 - 0x1p-24) * double(total))));
}

QK_HOST_DEVICE void write_no_draw(int64_t* id, float* logprob) {
  *id = -1;
  if (logprob) *logprob = NAN;
}

}  // namespace qk::sampling
