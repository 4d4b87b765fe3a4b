// The draw under top-p alone, which seldom needs to know where the cut lies.
//
// The winner is the first to arrive of the tokens that have less than top-p of the mass ranked
// before them. If the very first to arrive has more, so has every token ranked after it, and the
// next candidate is the first to arrive of those ranked before it. The first pass notes each
// group's highest lead, from which the first block lists the earliest arrivals and names a few
// candidates. A second pass sums the mass before each, in fp32. Where that is too close to call, or
// the list runs out, from_row.cuh finds the exact cut: the token is the same either way.
#pragma once

#include "sampling/bound.cuh"

namespace qk::sampling {

// At least this many arrivals are listed. With the least top-p, all fail in one draw of 10,000.
constexpr int kLeastEntrants = 32;
constexpr float kLeastTopP = 0.25f;

QK_HOST_DEVICE bool suits_candidates(const Rule& rule) {
  return rule.has_at_most_top_p() && rule.top_p >= kLeastTopP && rule.top_p < 1;
}

// The first pass. Fills in this block's part of the table of groups, and the first block's table of
// leads. Returns the best score that this thread has seen.
template <class T>
QK_DEVICE Extremes scan_with_leads(const Row<T>& row, const Team& team) {
  const Race race(rule().noise, /*from_probs=*/false, rule().temperature);
  Extremes own;
  float lead = -INFINITY;
  const auto note = [&](int piece, const Extremes& group) {
    own.include({group.best, ordinal_of(-INFINITY)});
    storage().groups[piece][lane()] = group.best;
    *team.in_block(&storage().early.leads[piece][lane()], 0) = ordinal_of(lead);
    lead = -INFINITY;
  };
  row.scan(team, note,
           [&](float score, uint32_t id) { lead = fmaxf(lead, race.lead_ceiling(score, id)); });
  return own;
}

// Lists every token whose lead reaches a bound, as far as they fit.
template <class T>
QK_DEVICE void list_entrants(const Row<T>& row) {
  find_bound(row, storage().early.leads, kLeastEntrants);
  const float least = from_ordinal(max(storage().bound, ordinal_of(-FLT_MAX)));
  const Race race(rule().noise, /*from_probs=*/false, rule().temperature);
  row.for_few_from(
      storage().early.leads, floor_of(least), storage().wanted, storage().wanted_count,
      [&](float score, uint32_t id) { return race.lead_ceiling(score, id) >= least; },
      [&](float score, uint32_t id) {
        const Standing standing = race.standing(score, id);
        if (standing.lead < least) return;
        const int slot = atomicAdd(&storage().entrant_count, 1);
        if (slot < kMaxEntrants) storage().early.entrants[slot] = {key_of(score, id), standing};
      });
  __syncthreads();
}

// One warp tells all blocks the candidates that follow `last`. Where there are no more, the last
// one is repeated.
QK_DEVICE void name_candidates(const Team& team, Key last) {
  const int count = storage().entrant_count <= kMaxEntrants ? storage().entrant_count : 0;
#pragma unroll 1
  for (Candidate& candidate : storage().candidates) {
    Entrant own;
#pragma unroll 1
    for (int i = lane(); i < count; i += kWarpSize) {
      const Entrant entrant = storage().early.entrants[i];
      if (entrant.key > last && entrant.standing.beats(own.standing)) own = entrant;
    }
    const bool is_first = across_warp(own.standing).noise == own.standing.noise;
    last = higher(last, warp_max(is_first ? own.key : 0));
    if (lane() < team.size)
      *team.in_block(&candidate, lane()) = {id_of(last), score_of(last),
                                            next_above(score_of(last))};
  }
}

QK_DEVICE Weights across_warp(Weights own) {
  own.total = warp_sum(own.total);
#pragma unroll
  for (float& before : own.before) before = warp_sum(before);
  return own;
}

// The second pass, over those of this thread's groups that reach `floor`.
template <class T>
QK_DEVICE Weights weigh(const Row<T>& row, const Team& team, Key floor,
                        const Candidate (&candidates)[kCandidates]) {
  const Masses masses = row_masses();
  Weights own;
  row.for_groups_from(team, storage().groups, floor, /*backwards=*/true, [&](int piece) {
    Weights group;
    const auto add = [&](float score, uint32_t id) {
      const float ratio = masses.ratio(score);
      group.total += ratio;
#pragma unroll
      for (int i = 0; i < kCandidates; ++i) {
        if (score >= candidates[i].score_to_precede(id)) group.before[i] += ratio;
      }
    };
    // In a piece that holds no candidate all ids break ties alike, which halves the work.
    const uint32_t first_id = row.first_id(piece);
    bool holds_candidate = false;
#pragma unroll
    for (const Candidate& candidate : candidates)
      holds_candidate |= first_id <= candidate.id && candidate.id < row.end_id(piece);
    if (__any_sync(kAllLanes, holds_candidate)) {
      row.read_group(piece, add);
    } else {
      row.read_group(piece, [&](float score, uint32_t) { add(score, first_id); });
    }
    own.total += group.total;
#pragma unroll
    for (int i = 0; i < kCandidates; ++i) own.before[i] += group.before[i];
    return true;
  });
  return own;
}

// Returns, in all threads of the team, whether it has drawn.
template <class T>
QK_DEVICE_CALL bool draw_from_candidates(Row<T> row, Team team) {
  // How far the sums may be from those of the integer masses, as a share of the total. Each of two
  // sums is off by 2^-24 for each addition that a term passes through: those in its group, and
  // under 32 more. The rounding of a row's masses to integers comes to half of that at most.
  const float tolerance = (row.group_length() + 32) * 0x1p-22f;
  if (team.rank == 0) list_entrants(row);
  float total = 0;
  for (Key rejected = 0;;) {
    if (team.rank == 0 && warp() == 0) name_candidates(team, rejected);
    team.sync();
    Candidate candidates[kCandidates];
#pragma unroll
    for (int i = 0; i < kCandidates; ++i) candidates[i] = storage().candidates[i];
    if (candidates[0].id == id_of(rejected)) return false;

    // Once the total is known, only the tokens ranked before a candidate matter.
    const Key floor = rejected ? floor_of(candidates[0].score) : row_masses().floor();
    team.contribute(storage().weight_boxes, weigh(row, team, floor, candidates));
    team.sync();
    const Weights weights = team.combined(storage().weight_boxes);
    if (!rejected) total = weights.total;
    const float low = (rule().top_p - tolerance) * total, high = (rule().top_p + tolerance) * total;
    // The first candidate that may survive, or else the last.
    Candidate chosen = candidates[kCandidates - 1];
    float before = INFINITY;
#pragma unroll
    for (int i = kCandidates - 1; i >= 0; --i) {
      if (weights.before[i] <= high) chosen = candidates[i], before = weights.before[i];
    }
    if (before < low && team.leads()) *storage().id = chosen.id;
    if (before <= high) return before < low;
    rejected = key_of(chosen.score, chosen.id);
  }
}

}  // namespace qk::sampling
