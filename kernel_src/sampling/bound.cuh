// A quick lower bound on the k-th highest value in a row, from a table of its groups' maxima. The
// maxima of disjoint sets of tokens belong to different tokens, so the k-th highest of them is one.
#pragma once

#include "sampling/draw.cuh"

namespace qk::sampling {

// One warp finds by bisection a value that k sets reach.
QK_DEVICE void bound_by_sets(int k, uint32_t* highest) {
  constexpr int kEach = kSets / kWarpSize, kSteps = 10;
  uint32_t own[kEach], low = UINT32_MAX, high = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    own[i] = storage().set_maxima[lane() * kEach + i];
    low = min(low, own[i]), high = max(high, own[i]);
  }
  low = __reduce_min_sync(kAllLanes, low), high = __reduce_max_sync(kAllLanes, high);
  if (highest && lane() == 0) *highest = high;
  int reaching = kSets;
#pragma unroll 1
  for (int step = 0; step < kSteps && low < high && reaching > k + k / 8; ++step) {
    const uint32_t middle = high - (high - low) / 2;
    int count = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) count += own[i] >= middle;
    count = __reduce_add_sync(kAllLanes, count);
    if (count >= k) {
      low = middle, reaching = count;
    } else {
      high = middle - 1;
    }
  }
  if (lane() == 0) {
    storage().bound = k <= kSets ? low : 0;
    storage().bound_is_tight = k <= kSets && reaching <= kSets * 3 / 4;
  }
}

// Sets storage().bound and, if given, `highest` in the table. For one block, once. A set has one
// lane of every eighth piece, so that good tokens with neighbouring ids fall in different sets.
template <class T>
QK_DEVICE void find_bound(const Row<T>& row, const GroupTable& table, int k,
                          uint32_t* highest = nullptr) {
  uint32_t best = 0;
  row.for_each_piece([&](int piece) { best = max(best, table[piece][lane()]); });
  atomicMax(&storage().set_maxima[threadIdx.x % kSets], best);
  __syncthreads();
  if (warp() == 0) bound_by_sets(k, highest);
  __syncthreads();
}

}  // namespace qk::sampling
