// Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011).
#pragma once

#include "common/types.h"

namespace qk {

struct PhiloxWords {
  uint32_t word[4];
};

QK_HOST_DEVICE PhiloxWords philox(uint64_t key, uint64_t counter) {
  uint32_t key0 = uint32_t(key), key1 = uint32_t(key >> 32);
  PhiloxWords state{{uint32_t(counter), uint32_t(counter >> 32), 0, 0}};
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t(0xD2511F53u) * state.word[0];
    const uint64_t second = uint64_t(0xCD9E8D57u) * state.word[2];
    state = {{uint32_t(second >> 32) ^ state.word[1] ^ key0, uint32_t(second),
              uint32_t(first >> 32) ^ state.word[3] ^ key1, uint32_t(first)}};
    key0 += 0x9E3779B9u;
    key1 += 0xBB67AE85u;
  }
  return state;
}

}  // namespace qk
