// The draw is a race. Each token gets an exponential arrival time, a function of the seed, the
// offset and its id, divided by its probability; the first to arrive wins. Taking a maximum is
// exact and needs no normalising, so the winner does not depend on how a row is divided.
#pragma once

#include "common/philox.h"
#include "sampling/order.h"

#ifdef __CUDACC__
#include "common/ptx/math.cuh"
#endif

namespace qk::sampling {

constexpr float kLn2 = 0.69314718056f;

// For normal, positive values.
QK_HOST_DEVICE float quick_log2(float value) {
#ifdef __CUDA_ARCH__
  return ptx::log2(value);
#else
  return std::log2(value);
#endif
}

// A random permutation of the 32-bit ids. Philox turns the seed and the offset into its keys; a
// Philox round for each token as well would cost more than reading the row.
class Noise {
 public:
  Noise() = default;
  QK_HOST_DEVICE Noise(int64_t seed, int64_t offset) : keys_(philox(seed, offset)) {}

  QK_HOST_DEVICE uint32_t operator()(uint32_t id) const {
    uint32_t x = id * kFirst + keys_.word[0];
    x = (x ^ x >> 16 ^ keys_.word[1]) * kSecond;
    return (x ^ x >> 16 ^ keys_.word[2]) * kThird + keys_.word[3];
  }

  QK_HOST_DEVICE uint32_t id_with(uint32_t noise) const {
    uint32_t x = (noise - keys_.word[3]) * inverse(kThird) ^ keys_.word[2];
    x = (x ^ x >> 16) * inverse(kSecond) ^ keys_.word[1];
    return ((x ^ x >> 16) - keys_.word[0]) * inverse(kFirst);
  }

 private:
  // 2^32 over the golden ratio, and the fractions of the square roots of 3 and 7, made odd.
  static constexpr uint32_t kFirst = 0x9E3779B9u, kSecond = 0xBB67AE85u, kThird = 0xA54FF53Bu;

  // Modulo 2^32. Each step of Newton's iteration doubles the number of right bits.
  static QK_HOST_DEVICE constexpr uint32_t inverse(uint32_t odd) {
    uint32_t x = odd;
    for (int step = 0; step < 4; ++step) x *= 2 - odd * x;
    return x;
  }

  PhiloxWords keys_;
};

// log2 of the arrival time -ln(1 - u). Winners have small u, where 1 - u would lose its digits.
QK_HOST_DEVICE float log2_arrival(uint32_t noise) {
  const float u = fmaf(float(noise), 0x1.fffffep-33f, 0x1p-33f);  // strictly between 0 and 1
  const float series = u * fmaf(u, fmaf(u, 1.0f / 3, 0.5f), 1.0f);
  const float exact = -kLn2 * quick_log2(1.0f - u);
  return quick_log2(u < 0x1p-5f ? series : exact);
}

// Where a token stands. Its lead is score - temperature * ln(arrival time), which is higher the
// earlier it arrives. Beside a large score fp32 would round the second term away, so what rounding
// leaves is kept too. The noise breaks ties and names the token.
struct Standing {
  float lead = -INFINITY;
  float remainder = 0;
  uint32_t noise = 0;

  QK_HOST_DEVICE bool beats(const Standing& other) const {
    if (lead != other.lead) return lead > other.lead;
    return remainder > other.remainder || (remainder == other.remainder && noise < other.noise);
  }

  QK_HOST_DEVICE void include(const Standing& other) {
    if (other.beats(*this)) *this = other;
  }
};

class Race {
 public:
  QK_HOST_DEVICE Race(const Noise& noise, bool from_probs, float temperature)
      : noise_(noise), from_probs_(from_probs), spread_(from_probs ? 1.0f : temperature * kLn2) {
    set_lead_to_beat(-INFINITY);
  }

  QK_HOST_DEVICE Standing standing(float score, uint32_t id) const {
    const uint32_t noise = noise_(id);
#ifdef __CUDA_ARCH__
    const float level = from_probs_ ? __log2f(score) : score;
#else
    const float level = from_probs_ ? std::log2(score) : score;
#endif
    const float delay = log2_arrival(noise), lead = fmaf(-spread_, delay, level);
    return {lead, fmaf(-spread_, delay, level - lead), noise};
  }

  QK_HOST_DEVICE uint32_t id_at(const Standing& standing) const {
    return noise_.id_with(standing.noise);
  }

  // No less than the token's lead, and quicker to find: the arrival time is at least u.
  QK_HOST_DEVICE float lead_ceiling(float score, uint32_t id) const {
#ifdef __CUDA_ARCH__
    return fmaf(-spread_, ptx::log2(float(noise_(id))) - kNoiseBits, score);  // of logits only
#else
    // Exponents stand in for the logarithms, which are dear here.
    const float level =
        from_probs_ ? float(int(bit_cast<uint32_t>(score) >> 23 & 0xFF) - 126) : score;
    return level + spread_ * float(__builtin_clz(noise_(id) | 1) + 3);
#endif
  }

  // A quick test, which is true of every token whose lead reaches the lead to beat.
  QK_HOST_DEVICE bool may_lead(float score, uint32_t id) const {
#ifdef __CUDA_ARCH__
    if (from_probs_) return score > float(noise_(id)) * threshold_;
    return fmaf(-spread_, ptx::log2(float(noise_(id))), score) >= threshold_;
#else
    return lead_ceiling(score, id) >= threshold_;
#endif
  }

  QK_HOST_DEVICE void set_lead_to_beat(float lead) {
    threshold_ = fmaxf(lead, -FLT_MAX);
#ifdef __CUDA_ARCH__
    // The noise's scale is taken off once here, and not for each token. A lead may have been
    // rounded up, so this starts from the number below and rounds down.
    threshold_ = from_probs_
                     ? ptx::exp2(fminf(threshold_ - kNoiseBits, 127))
                     : fmaxf(__fmaf_rd(-spread_, kNoiseBits, next_below(threshold_)), -FLT_MAX);
#endif
  }

 private:
  static constexpr float kNoiseBits = 32.001f;  // and a margin for the error of the logarithms

  Noise noise_;
  bool from_probs_;
  float spread_;
  float threshold_;  // of may_lead
};

}  // namespace qk::sampling
