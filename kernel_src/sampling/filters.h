// One row's parameters, and what top-k, top-p and min-p mean. The CPU and the GPU share all of it.
#pragma once

#include "common/convert.h"
#include "sampling/race.h"
#include "sampling/sampling.h"

namespace qk::sampling {

QK_HOST_DEVICE bool is_temperature(double value) { return value >= 0 && value <= FLT_MAX; }
QK_HOST_DEVICE bool is_fraction(double value) { return value >= 0 && value <= 1; }
QK_HOST_DEVICE bool is_whole(double value) { return value - trunc(value) == 0; }

// One row's value of a parameter. It is loaded apart from its use, so that a GPU thread waits for
// all of a row's parameters at once.
class Number {
 public:
  template <class T>
  QK_HOST_DEVICE Number(const PerRow<T>& parameter, int64_t row)
      : dtype_(parameter.dtype), bits_(bit_cast<uint64_t>(parameter.constant)) {
    if (!parameter.data) return;
    const int64_t index = row * parameter.stride;
    bits_ = dtype_ == DType::kF32 || dtype_ == DType::kI32
                ? static_cast<const uint32_t*>(parameter.data)[index]
                : static_cast<const uint64_t*>(parameter.data)[index];
  }

  QK_HOST_DEVICE double real() const {
    if (dtype_ == DType::kF64) return bit_cast<double>(bits_);
    if (dtype_ == DType::kF32) return bit_cast<float>(uint32_t(bits_));
    return dtype_ == DType::kI32 ? double(int32_t(bits_)) : double(int64_t(bits_));
  }

  QK_HOST_DEVICE bool fits_int64() const {
    return dtype_ == DType::kI64 || (is_whole(real()) && fabs(real()) < 0x1p63);
  }

  QK_HOST_DEVICE int64_t whole() const {
    return dtype_ == DType::kI64 ? int64_t(bits_) : fits_int64() ? int64_t(real()) : 0;
  }

 private:
  DType dtype_;
  uint64_t bits_;
};

struct Rule {
  bool valid;
  float temperature;  // positive: a temperature of 0 becomes top_k = 1
  int top_k;          // 0 for none
  float top_p;
  float min_p;
  Noise noise;

  QK_HOST_DEVICE bool has_at_most_top_p() const { return top_k == 0 && min_p == 0; }
  QK_HOST_DEVICE bool keeps_all() const { return has_at_most_top_p() && top_p == 1; }
};

QK_HOST_DEVICE Rule rule_for(const SamplingArgs& args, int64_t row) {
  const Number seed(args.seed, row), offset(args.offset, row);
  const Number given_temperature(args.temperature, row), given_top_k(args.top_k, row);
  const Number given_top_p(args.top_p, row), given_min_p(args.min_p, row);
  const double temperature = given_temperature.real(), top_k = given_top_k.real();
  const double top_p = given_top_p.real(), min_p = given_min_p.real();
  const Noise noise(seed.whole(), offset.whole());
  const bool valid = offset.fits_int64() && is_temperature(temperature) && is_whole(top_k) &&
                     is_fraction(top_p) && is_fraction(min_p);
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

  QK_HOST_DEVICE float best() const { return best_; }
  QK_HOST_DEVICE void set_best(float best) { best_ = best; }

  // Of the token's probability to the best one's.
  QK_HOST_DEVICE float ratio(float logit) const {
#ifdef __CUDA_ARCH__
    return ptx::exp2((logit - best_) * per_logit_);
#else
    return std::exp2((logit - best_) * per_logit_);
#endif
  }

  static QK_HOST_DEVICE uint64_t of_ratio(float ratio) {
#ifdef __CUDA_ARCH__
    return __float2ull_rn(ratio * kBest);
#else
    return uint64_t(int64_t(double(ratio * kBest) + 0.5));
#endif
  }

  QK_HOST_DEVICE uint64_t operator()(float logit) const { return of_ratio(ratio(logit)); }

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

constexpr int64_t kNoToken = -1;

QK_HOST_DEVICE void write_no_draw(int64_t* id, float* logprob) {
  *id = kNoToken;
  if (logprob) *logprob = NAN;
}

}  // namespace qk::sampling
