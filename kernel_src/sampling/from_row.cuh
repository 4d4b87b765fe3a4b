// The draw when the survivors may be too many to list, by the whole cluster.
//
// Each filter takes two passes. A histogram finds the bin that holds its cut. Then the tokens above
// that bin race while those in it are listed, and the list settles the exact cut. The arithmetic
// for each token bounds the speed.
#pragma once

#include "sampling/draw.cuh"

namespace qk::sampling {

// Gives every block the keys that all have listed, unless they overflow, and returns their number.
// Each appends the others' keys to its own, which stay in place for the others to read.
QK_DEVICE int merge_lists(const Team& team) {
  team.sync();
  const int count = lane() < team.size ? *team.in_block(&storage().listed, lane()) : 0;
  const int total = __reduce_add_sync(kAllLanes, count);
  constexpr int kThreadsPerPeer = kThreads / kMaxCluster;
  const int peer = threadIdx.x / kThreadsPerPeer;
  if (total <= kListCapacity && peer < team.size && peer != team.rank) {
    const int start =
        __reduce_add_sync(kAllLanes, lane() < peer || lane() == team.rank ? count : 0);
    const int length = __shfl_sync(kAllLanes, count, peer);
    const Key* source = team.in_block(storage().list, peer);
#pragma unroll 4
    for (int i = threadIdx.x % kThreadsPerPeer; i < length; i += kThreadsPerPeer) {
      storage().list[start + i] = source[i];
    }
  }
  team.sync();
  if (threadIdx.x == 0) storage().listed = storage().lead_to_beat = 0;
  return total;
}

// Lists this block's keys from `low` to `high`. Those above, with a score of `least` or more, race.
template <bool kFromProbs, bool kWithMass, class T>
QK_DEVICE_CALL Tally race_and_list(Row<T> row, Team team, Key low, Key high, float least) {
  // Comparing scores and ids takes fewer instructions than making keys.
  const float low_score = score_of(low), high_score = score_of(higher(low, high));
  // Of the tokens that score high_score, those below this id are above `high`. That is all of them
  // if `high` has the ordinal of -0, which no token has.
  uint32_t high_id = high < low ? min(id_of(low), UINT32_MAX - 1) + 1 : id_of(high);
  if (high >= low && high < floor_of(high_score)) high_id = UINT32_MAX;
  const uint32_t last_id =
      low_score == high_score ? id_of(higher(low, floor_of(low_score))) : UINT32_MAX;
  const Masses masses = row_masses();
  const auto admitted = [&](float score, uint32_t id) {
    return key_of(score, id) > high && score >= least;
  };
  SharedRace race(row.read_few(), kFromProbs, admitted);
  uint64_t mass = 0;
  bool full = false;
  const auto may_matter = [&](float score, uint32_t id) {
    const bool above = (score > high_score) | ((score == high_score) & (id < high_id));
    if constexpr (kWithMass) mass += masses(above && score >= least ? score : -INFINITY);
    return (above & race.may_lead(score, id)) | (!above & (score >= low_score) & (id <= last_id));
  };
  const auto list_or_enter = [&](float score, uint32_t id) {
    const Key key = key_of(score, id);
    if (key <= high && key >= low) full = add_to_list(key);
    if (admitted(score, id)) race.enter(score, id);
  };
  row.for_groups_from(team, storage().groups, low, /*backwards=*/false, [&](int piece) {
    row.read_group(piece, may_matter, list_or_enter);
    race.share();
    return !__any_sync(kAllLanes, full);
  });
  return {race.leader, mass};
}

// Applies one filter, and returns the lowest key that it keeps: only the first block's is right,
// unless another filter follows. `tally` and `count` are left for `finish`.
template <class T>
QK_DEVICE Key apply_filter(const Row<T>& row, const Team& team, Search search, bool is_last,
                           Tally& tally, int& count) {
  while (true) {
    if (!search.is_over()) search = narrow_in_row(row, team, search);
    if (!search.by_mass() && search.within > kListCapacity) continue;
    const Key low = search.low, high = search.high;
    const float least = score_of(higher(low, min_p_floor(rule(), row_masses())));
    // A histogram of masses has added up those above the bin, unless min-p drops some of them.
    const bool mass_is_known = search.by_mass() && rule().min_p == 0;
    tally = storage().from_probs ? race_and_list<true, false>(row, team, low, high, least)
            : storage().logprob && !mass_is_known
                ? race_and_list<false, true>(row, team, low, high, least)
                : race_and_list<false, false>(row, team, low, high, least);
    if (mass_is_known && team.leads()) tally.mass = search.above;
    count = merge_lists(team);
    if (count <= kListCapacity) break;
  }
  if (search.is_over() || (is_last && team.rank > 0)) return search.low;
  return find_cut_in_list(search, count);
}

template <class T>
QK_DEVICE void draw_from_row(Row<T> row, Team team, Key floor) {
  const bool has_top_k = rule().top_k > 0, has_top_p = rule().top_p < 1;
  Tally tally;
  int count = 0;
  if (has_top_k) floor = apply_filter(row, team, top_k_search(floor), !has_top_p, tally, count);
  if (has_top_p || !has_top_k) {
    const Search search = has_top_p
                              ? top_p_search(floor)
                              : Search::all_from(higher(floor, min_p_floor(rule(), row_masses())));
    floor = apply_filter(row, team, search, true, tally, count);
  }
  finish(row, team, tally, floor, team.rank == 0 ? count : 0);
}

}  // namespace qk::sampling
