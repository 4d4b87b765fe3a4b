// Exact selection without sorting: finds the key at which the tokens, taken from the best down,
// reach a count (top-k) or a share of the mass (top-p). A histogram narrows the range of keys until
// few are left in it, and those are compared with each other.
#pragma once

#include "sampling/filters.h"
#include "sampling/team.cuh"

namespace qk::sampling {

constexpr int kDigitBits = 12;
constexpr int kBins = 1 << kDigitBits;
constexpr int kBinsPerThread = kBins / kThreads;
constexpr int kQuadsPerThread = kBinsPerThread / 4;

// Comparing each key with each costs the square of their number: for this many, about as much as
// one more histogram.
constexpr int kMaxFinalists = 96;

struct Search {
  static constexpr uint64_t kUnknown = UINT64_MAX;

  Key low, high;       // the cut is in this range
  uint64_t target;     // the amount still wanted from it; for top-p, unknown until the total is
  float top_p;         // below 1 if the amount is a mass, and not a count
  uint64_t within;     // the amount in the range
  uint64_t above = 0;  // and above it

  static QK_DEVICE Search for_count(Key low, Key high, int count) {
    return {low, high, uint64_t(count), 1, kUnknown};
  }

  static QK_DEVICE Search for_share(Key low, Key high, float top_p) {
    return {low, high, kUnknown, top_p, kUnknown};
  }

  // A search with an empty range, above which every key from `floor` up lies.
  static QK_DEVICE Search all_from(Key floor) { return {floor, floor - 1, 0, 1, 0}; }

  QK_DEVICE bool is_over() const { return high < low; }
  QK_DEVICE bool by_mass() const { return top_p < 1; }
  QK_DEVICE bool contains(Key key) const { return high - key <= high - low; }
  QK_DEVICE uint64_t target_given(uint64_t total) const {
    return target == kUnknown ? top_p_target(top_p, total) : target;
  }
};

struct Finalist {
  Key key;
  uint64_t amount;
};

constexpr int kNoBin = -1;

struct SelectStorage {
  // The two halves of 64-bit sums: shared memory has no native 64-bit atomic add.
  alignas(16) uint32_t bins_low[kBins + kWarpSize];
  alignas(16) uint32_t bins_high[kBins + kWarpSize];
  alignas(16) Finalist finalists[kMaxFinalists];
  uint64_t warp_totals[kWarps];
  uint64_t remaining, in_chosen_bin, above_chosen_bin;
  int chosen_bin;
  int finalist_count;
  Key cut;
};

// Takes the additions that are not wanted. That is cheaper than a branch around them.
QK_DEVICE int spare_bin() { return kBins + lane(); }

// Divides a search's range into bins of equally many keys, from the top.
class KeyBins {
 public:
  QK_DEVICE explicit KeyBins(const Search& search) : search_(search) {
    shift_ = max(0, 64 - __clzll(search.high - search.low) - kDigitBits);
  }

  QK_DEVICE int bin_of(Key key, float) const {
    return search_.contains(key) ? int((search_.high - key) >> shift_) : spare_bin();
  }

  QK_DEVICE void confine(Search& search, int bin) const {
    search.high -= Key(bin) << shift_;
    search.low = search.high - min(search.high - search.low, (Key(1) << shift_) - 1);
  }

 private:
  Search search_;
  int shift_;
};

// Divides it into bins equally wide in score. Half of all keys lie between -1 and 1, so KeyBins
// crowd a row of logits into a few dozen bins. Tokens outside the range must amount to nothing.
class ScoreBins {
 public:
  QK_DEVICE explicit ScoreBins(const Search& search) {
    const float best = score_of(search.high), span = best - score_of(search.low);
    constexpr uint32_t kExponent = 0x7F800000u;  // a power of two, so that the edges are exact
    per_score_ = __uint_as_float(__float_as_uint((kBins - 2) / span) & kExponent);
    are_exact_ = span > 0x1p-100f && fabsf(best) * per_score_ < 0x1p21f;
    top_ = rounded_down(best);
  }

  // Not if the range is very narrow, in itself or beside its scores.
  QK_DEVICE bool are_exact() const { return are_exact_; }

  QK_DEVICE int bin_of(Key, float score) const {
    return min(__float_as_uint(top_) - __float_as_uint(rounded_down(score)), unsigned(spare_bin()));
  }

  QK_DEVICE void confine(Search& search, int bin) const {
    const float edge = top_ - kWhole - bin;
    search.low = higher(search.low, floor_of(edge / per_score_));
    search.high = min(search.high, floor_of((edge + 1) / per_score_) - 1);
  }

 private:
  static constexpr float kWhole = 0x1.8p23f;  // around this, floats are the whole numbers

  QK_DEVICE float rounded_down(float score) const { return __fmaf_rd(score, per_score_, kWhole); }

  float per_score_, top_;
  bool are_exact_;
};

QK_DEVICE void add_to_bin(SelectStorage& storage, int bin, uint64_t amount) {
  const uint32_t low = uint32_t(amount);
  const uint32_t carry = atomicAdd(&storage.bins_low[bin], low) > ~low;
  const uint32_t high = uint32_t(amount >> 32) + carry;
  atomicAdd(&storage.bins_high[high != 0 ? bin : spare_bin()], high);
}

// Adds the bins that `thread` looks after to `sums`.
QK_DEVICE void add_bins(uint64_t (&sums)[kBinsPerThread], const SelectStorage& storage,
                        int thread) {
#pragma unroll
  for (int quad = 0; quad < kQuadsPerThread; ++quad) {
    const int index = thread * kQuadsPerThread + quad;
    const uint4 low = reinterpret_cast<const uint4*>(storage.bins_low)[index];
    const uint4 high = reinterpret_cast<const uint4*>(storage.bins_high)[index];
    sums[4 * quad] += uint64_t(high.x) << 32 | low.x;
    sums[4 * quad + 1] += uint64_t(high.y) << 32 | low.y;
    sums[4 * quad + 2] += uint64_t(high.z) << 32 | low.z;
    sums[4 * quad + 3] += uint64_t(high.w) << 32 | low.w;
  }
}

QK_DEVICE uint64_t total_of(const uint64_t (&sums)[kBinsPerThread]) {
  uint64_t total = 0;
#pragma unroll
  for (const uint64_t sum : sums) total += sum;
  return total;
}

// One warp finds the bin where the running sum reaches the target: first the warp whose bins hold
// it, then the bin. Only those few bins cross between blocks.
QK_DEVICE void choose_bin(const Team& team, SelectStorage& storage, const Search& search) {
  uint64_t own = 0;
#pragma unroll
  for (int rank = 0; rank < kMaxCluster; ++rank) {
    if (rank < team.size && lane() < kWarps)
      own += team.in_block(&storage, rank)->warp_totals[lane()];
  }
  const uint64_t running = warp_prefix_sum(own);
  const uint64_t target = search.target_given(__shfl_sync(kAllLanes, running, kWarpSize - 1));
  const int holder = __ffs(__ballot_sync(kAllLanes, running >= target)) - 1;
  if (holder < 0) {
    if (lane() == 0) storage.chosen_bin = kNoBin;
    return;
  }
  const uint64_t above_holder = __shfl_sync(kAllLanes, running - own, holder);

  const int thread = holder * kWarpSize + lane();
  uint64_t sums[kBinsPerThread] = {};
#pragma unroll 4
  for (int rank = 0; rank < team.size; ++rank)
    add_bins(sums, *team.in_block(&storage, rank), thread);
  own = total_of(sums);
  uint64_t before = above_holder + warp_prefix_sum(own) - own;
#pragma unroll
  for (int i = 0; i < kBinsPerThread; before += sums[i++]) {
    if (before < target && target <= before + sums[i]) {
      storage.chosen_bin = thread * kBinsPerThread + i;
      storage.remaining = target - before;
      storage.in_chosen_bin = sums[i];
      storage.above_chosen_bin = before;
    }
  }
}

// Narrows the search to one of `bins`, over the keys that for_each(f) hands to f(key, score).
// Returns false, and leaves the search as it is, if they fall short of the target.
template <class Bins, class ForEach>
QK_DEVICE bool narrow(const Team& team, SelectStorage& storage, Search& search, const Bins bins,
                      const Masses& masses, ForEach for_each) {
#pragma unroll
  for (int quad = 0; quad < kQuadsPerThread; ++quad) {
    reinterpret_cast<uint4*>(storage.bins_low)[quad * kThreads + threadIdx.x] = {};
    reinterpret_cast<uint4*>(storage.bins_high)[quad * kThreads + threadIdx.x] = {};
  }
  __syncthreads();
  if (search.by_mass()) {
    for_each(
        [&](Key key, float score) { add_to_bin(storage, bins.bin_of(key, score), masses(score)); });
  } else {
    for_each(
        [&](Key key, float score) { atomicAdd(&storage.bins_low[bins.bin_of(key, score)], 1); });
  }
  __syncthreads();
  uint64_t sums[kBinsPerThread] = {};
  add_bins(sums, storage, threadIdx.x);
  const uint64_t total = warp_sum(total_of(sums));
  if (lane() == 0) storage.warp_totals[warp()] = total;
  team.sync();
  if (warp() == 0) choose_bin(team, storage, search);
  team.sync();
  if (storage.chosen_bin == kNoBin) return false;
  search.target = storage.remaining;
  search.within = storage.in_chosen_bin;
  search.above += storage.above_chosen_bin;
  bins.confine(search, storage.chosen_bin);
  return true;
}

// Finishes a search within one block, over a list that holds every key in its range. Returns the
// lowest key that survives.
QK_DEVICE Key find_cut(SelectStorage& storage, Search search, Masses masses, const Key* list,
                       int count) {
  for (int expected = count;; expected = 0) {
    __syncthreads();
    if (expected <= kMaxFinalists) {
      if (threadIdx.x == 0) storage.finalist_count = 0, storage.cut = search.low;
      __syncthreads();
      for (int i = threadIdx.x; i < count; i += kThreads) {
        if (!search.contains(list[i])) continue;
        const int slot = atomicAdd(&storage.finalist_count, 1);
        if (slot >= kMaxFinalists) break;
        storage.finalists[slot] = {list[i], search.by_mass() ? masses(score_of(list[i])) : 1};
      }
      __syncthreads();
      if (storage.finalist_count <= kMaxFinalists) break;
    }
    const bool reached =
        narrow(Team::block(), storage, search, KeyBins(search), masses, [&](auto f) {
          for (int i = threadIdx.x; i < count; i += kThreads) f(list[i], score_of(list[i]));
        });
    if (!reached) return search.low;
  }

  if (const int finalists = storage.finalist_count; threadIdx.x < finalists) {
    const Finalist own = storage.finalists[threadIdx.x];
    uint64_t before = 0, total = 0;
    for (int i = 0; i < finalists; ++i) {
      const Finalist other = storage.finalists[i];
      total += other.amount;
      if (other.key > own.key) before += other.amount;
    }
    const uint64_t target = search.target_given(total);
    if (before < target && target <= before + own.amount) storage.cut = own.key;
  }
  __syncthreads();
  return storage.cut;
}

}  // namespace qk::sampling
