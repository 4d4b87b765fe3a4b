// A grouped product: its weights are stacks, and each run of tokens meets one expert's.
#pragma once

#include "common/indices.h"

namespace qk {

struct alignas(kVectorBytes) Group {
  int expert;
  int tokens;  // none if there is nothing to do
  int first_in_a, first_in_out;
};

// The most tokens of a group is one of these, or a power of two between.
constexpr int kSmallestGroups = 16, kLargestGroups = 128;

struct Groups {
  int experts = 0;  // none unless the product is grouped
  int count = 0;
  int most_tokens = 0;
  int64_t weight_bytes = 0, scale_words = 0;  // from one expert to the next

  // The empty groups come last. Without a list, each of `ids` is a group of one row.
  const Group* list = nullptr;
  Indices ids;
  Divisor top_k;
  bool shares_rows = false;  // `a` has one row for all of a token's ids

  QK_HOST_DEVICE explicit operator bool() const { return experts > 0; }
  QK_HOST_DEVICE bool has(int64_t expert) const { return expert >= 0 && expert < experts; }

  QK_HOST_DEVICE Group operator[](int index) const {
    if (list) return list[index];
    const int token = index / top_k;
    const int64_t expert = ids.at(token, index - token * top_k.value);
    return {int(expert), has(expert), shares_rows ? token : index, index};
  }
};

}  // namespace qk
