// The draw under a modest top-k, by one block that has the whole table of groups.
//
// The table bounds the k-th best score from below. The few groups that reach the bound are read
// again, and their tokens that reach it are listed and filtered. Latency bounds the speed, and an
// instruction that all 16 warps run costs as much as four in one warp: most steps are left to a
// few.
#pragma once

#include "sampling/bound.cuh"

namespace qk::sampling {

// The bound loosens as k nears the number of groups, and the list must hold all that reach it.
constexpr int kMaxListedTopK = kListCapacity / 4;
constexpr int kShortList = 256;

// For a larger k, or many ties: a key that k groups reach, and not many more.
template <class T>
QK_DEVICE_CALL Key bound_by_groups(Row<T> row, Key floor) {
  Search search = top_k_search(floor);
  const auto for_each = [&](auto f) {
    row.for_each_piece([&](int piece) { f(row.least_best_key(storage().groups, piece), 0.0f); });
  };
  // The groups of a piece have one key if they tie, so a warp's worth cannot be told apart.
  while (search.within > uint64_t(kWarpSize + rule().top_k / 4) &&
         narrow(Team::block(), storage().select, search, KeyBins(search), Masses(0, 1), for_each)) {
  }
  return search.low;
}

// Lists the keys from `floor` up, as far as they fit, and returns their number.
template <class T>
QK_DEVICE_CALL int list_from(Row<T> row, Key floor) {
  const float least = score_of(floor);
  row.for_few_from(
      storage().groups, floor, storage().wanted, storage().wanted_count,
      [&](float score, uint32_t) { return score >= least; },
      [&](float score, uint32_t id) {
        if (key_of(score, id) >= floor) add_to_list(key_of(score, id));
      });
  __syncthreads();
  return storage().listed;
}

// A thread for each listed token, which finds its rank by comparing it with all the others.
template <class T>
QK_DEVICE void draw_from_short_list(const Row<T>& row, int count) {
  const int warps = ceil_div(count, kWarpSize);
  if (warp() >= warps) return;
  const bool listed = threadIdx.x < count;
  const Key key = storage().list[listed ? threadIdx.x : 0];
  const Masses masses = row_masses();
  const uint64_t mass = masses(score_of(key));
  const Standing standing = new_race().standing(score_of(key), id_of(key));
  int rank = 0;
#pragma unroll 8
  for (int i = 0; i < count; ++i) rank += storage().list[i] > key;
  bool survives = listed && rank < rule().top_k;

  if (rule().top_p < 1) {
    uint64_t* by_rank = storage().list + kShortList;
    if (survives) by_rank[rank] = mass;
    ptx::sync_warps(warps);
    uint64_t before = 0, total = 0;
#pragma unroll 4
    for (int i = 0; i < min(count, rule().top_k); ++i) {
      if (i == rank) before = total;
      total += by_rank[i];
    }
    survives = survives && before < top_p_target(rule().top_p, total);
  }
  survives = survives && key >= min_p_floor(rule(), masses);

  Standing* leaders = storage().leader_boxes.of_warps;
  uint64_t* sums = storage().mass_boxes.of_warps;
  const Standing leader = across_warp(survives ? standing : Standing{});
  const uint64_t sum = storage().logprob ? warp_sum(survives ? mass : 0) : 0;
  if (lane() == 0) leaders[warp()] = leader, sums[warp()] = sum;
  ptx::sync_warps(warps);
  if (threadIdx.x > 0) return;
  Tally tally{leader, sum};
  for (int other = 1; other < warps; ++other) {
    tally.leader.include(leaders[other]);
    tally.mass += sums[other];
  }
  write_winner(row, masses, tally);
}

template <class T>
QK_DEVICE void draw_from_list(const Row<T>& row, int vocabulary) {
  Key floor = higher(lowest_drawable(storage().from_probs), make_key(storage().bound, vocabulary));
  if (!storage().bound_is_tight) floor = bound_by_groups(row, floor);
  int count = list_from(row, floor);
  for (Search search = top_k_search(floor); count > kListCapacity; count = list_from(row, floor)) {
    search = narrow_in_row(row, Team::block(), search);
    floor = search.low;
    if (threadIdx.x == 0) storage().listed = storage().wanted_count = 0;
    __syncthreads();
  }
  if (count <= kShortList) return draw_from_short_list(row, count);
  floor = find_cut_in_list(top_k_search(floor), count);
  if (rule().top_p < 1) floor = find_cut_in_list(top_p_search(floor), count);
  finish(row, Team::block(), {}, floor, count);
}

}  // namespace qk::sampling
