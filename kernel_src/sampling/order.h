// The order of a row's tokens: by score, then by lower id. It is the order of one integer, the
// token's key, so every filter comes down to the lowest key that survives.
#pragma once

#include <cfloat>
#include <cmath>

#include "common/types.h"

namespace qk::sampling {

using Key = uint64_t;

// An integer that sorts as the score does. Both zeros are one score; NaNs lie past the infinities.
QK_HOST_DEVICE uint32_t ordinal_of(float score) {
  const uint32_t bits = bit_cast<uint32_t>(score + 0.0f);
  return bits ^ (uint32_t(int32_t(bits) >> 31) | 0x80000000u);
}

constexpr uint32_t kOrdinalOfNan = UINT32_MAX;

QK_HOST_DEVICE float from_ordinal(uint32_t ordinal) {
  return bit_cast<float>(ordinal ^ (uint32_t(int32_t(~ordinal) >> 31) | 0x80000000u));
}

QK_HOST_DEVICE float next_above(float score) { return from_ordinal(ordinal_of(score) + 1); }
QK_HOST_DEVICE float next_below(float score) { return from_ordinal(ordinal_of(score) - 1); }

QK_HOST_DEVICE Key make_key(uint32_t ordinal, uint32_t id) { return Key(ordinal) << 32 | ~id; }
QK_HOST_DEVICE Key key_of(float score, uint32_t id) { return make_key(ordinal_of(score), id); }
QK_HOST_DEVICE float score_of(Key key) { return from_ordinal(uint32_t(key >> 32)); }
QK_HOST_DEVICE uint32_t id_of(Key key) { return ~uint32_t(key); }

// No token with at least this score has a lower key.
QK_HOST_DEVICE Key floor_of(float score) { return key_of(score, ~0u); }

QK_HOST_DEVICE Key higher(Key a, Key b) { return a > b ? a : b; }

// The ordinals of a row's best and worst scores.
struct Extremes {
  uint32_t best = 0;
  uint32_t worst = UINT32_MAX;

  QK_HOST_DEVICE void include(const Extremes& other) {
    best = other.best > best ? other.best : best;
    worst = other.worst < worst ? other.worst : worst;
  }
};

// Below this lie -inf, or zero probability.
QK_HOST_DEVICE Key lowest_drawable(bool from_probs) {
  return floor_of(from_probs ? 0x1p-149f : -FLT_MAX);
}

// A negative probability, or a NaN with its sign bit set.
QK_HOST_DEVICE bool is_too_low(uint32_t ordinal, bool from_probs) {
  return ordinal < ordinal_of(from_probs ? 0.0f : -INFINITY);
}

QK_HOST_DEVICE bool can_draw(const Extremes& row, bool from_probs) {
  return row.best < ordinal_of(INFINITY) && make_key(row.best, 0) >= lowest_drawable(from_probs) &&
         !is_too_low(row.worst, from_probs);
}

}  // namespace qk::sampling
