// What the ways of drawing from a row share: the block's shared memory, and their common steps.
//
// Long steps that several paths take are real calls, which keeps the kernel small.
#pragma once

#include "sampling/row.cuh"
#include "sampling/select.cuh"

namespace qk::sampling {

constexpr int kListCapacity = 4096;
constexpr int kSets = 256;  // disjoint sets of groups, whose maxima one warp can hold

// A token that arrives early.
struct Entrant {
  Key key = 0;
  Standing standing;
};
constexpr int kMaxEntrants = 512;

// One pass tries this many. At top_p = 0.9, all fail in one draw of 5,000.
constexpr int kCandidates = 3;

struct Candidate {
  uint32_t id;
  float score, next_score;

  // The least score that ranks another token before this one.
  QK_DEVICE float score_to_precede(uint32_t other) const { return other < id ? score : next_score; }
};

// Sums in fp32 of Masses::ratio: over the row, and over the tokens ranked before each candidate.
struct Weights {
  float total = 0;
  float before[kCandidates] = {};
};

// A group's best logit, and the sum of its tokens' probabilities over that one's.
struct alignas(8) GroupWeight {
  float best, sum;
};

struct Storage {
  GroupTable groups;
  union {
    SelectStorage select;
    struct {
      GroupTable leads;
      Entrant entrants[kMaxEntrants];
    } early;
    GroupWeight group_weights[kMaxPieces][kWarpSize];
  };
  Key list[kListCapacity];
  alignas(16) uint32_t set_maxima[kSets];
  Mailboxes<Extremes> extremes_boxes;
  Mailboxes<Standing> leader_boxes;
  Mailboxes<uint64_t> mass_boxes;
  Mailboxes<Weights> weight_boxes;
  Candidate candidates[kCandidates];
  Rule rule;
  bool from_probs;
  int64_t* id;                              // where the results go
  float* logprob;                           // optional
  uint16_t wanted[kMaxPieces * kWarpSize];  // groups
  int listed, wanted_count, entrant_count;
  uint32_t best, bound, lead_to_beat;  // ordinals
  bool bound_is_tight;
};
static_assert(sizeof(Storage) <= 99 << 10, "the most that sm_86 gives a block");

QK_DEVICE Storage& storage() {
  extern __shared__ uint4 shared[];
  return *reinterpret_cast<Storage*>(shared);
}

QK_DEVICE const Rule& rule() { return storage().rule; }
QK_DEVICE Race new_race() { return {rule().noise, storage().from_probs, rule().temperature}; }

// One thread's part in a race of many tokens. The threads of a block tell each other their leads,
// so that nearly all tokens fail Race::may_lead and need not enter.
class SharedRace : public Race {
 public:
  // Starts from a few tokens, those that are admitted(score, id). storage().lead_to_beat must
  // be zero.
  template <class Few, class Admitted>
  QK_DEVICE SharedRace(const Few& few, bool from_probs, Admitted admitted)
      : Race(rule().noise, from_probs, rule().temperature) {
#pragma unroll
    for (int i = 0; i < Few::kCount; ++i) {
      if (admitted(few.scores[i], few.ids[i])) enter(few.scores[i], few.ids[i]);
    }
    share();
    __syncthreads();
    share();
  }

  QK_DEVICE void enter(float score, uint32_t id) { leader.include(standing(score, id)); }

  // For all lanes of a warp: takes up the best lead that the block has.
  QK_DEVICE void share() {
    uint32_t lead = __reduce_max_sync(kAllLanes, ordinal_of(leader.lead));
    if (lane() == 0) lead = max(lead, atomicMax(&storage().lead_to_beat, lead));
    set_lead_to_beat(from_ordinal(warp_uniform(lead)));
  }

  Standing leader;  // of the tokens that this thread has entered
};

// Whether there is a token to draw. If not, writes the row's results.
QK_DEVICE bool check_row(const Team& team, const Extremes& extremes) {
  const bool good = rule().valid && can_draw(extremes, storage().from_probs);
  if (!good && team.leads()) write_no_draw(storage().id, storage().logprob);
  return good;
}

// These need storage().best, the ordinal of the row's best score.
QK_DEVICE Masses row_masses() { return {from_ordinal(storage().best), rule().temperature}; }

QK_DEVICE Search top_k_search(Key floor) {
  return Search::for_count(floor, make_key(storage().best, 0), rule().top_k);
}

QK_DEVICE Search top_p_search(Key floor) {
  return Search::for_share(higher(floor, row_masses().floor()), make_key(storage().best, 0),
                           rule().top_p);
}

// If the row falls short of the target, returns a search that is over: all of it survives.
template <class T>
QK_DEVICE_CALL Search narrow_in_row(Row<T> row, Team team, Search search) {
  const Key floor = search.low;
  const auto narrow_to = [&](auto bins) {
    return narrow(team, storage().select, search, bins, row_masses(), [&](auto f) {
      row.for_groups_from(team, storage().groups, floor, /*backwards=*/true, [&](int piece) {
        row.read_group(piece, [&](float score, uint32_t id) { f(key_of(score, id), score); });
        return true;
      });
    });
  };
  const bool has_all_mass =
      search.by_mass() && search.target == Search::kUnknown && rule().top_k == 0;
  const bool reached = has_all_mass && ScoreBins(search).are_exact() ? narrow_to(ScoreBins(search))
                                                                     : narrow_to(KeyBins(search));
  return reached ? search : Search::all_from(floor);
}

// Adds a key to this block's list, and returns whether the list has overflowed.
QK_DEVICE bool add_to_list(Key key) {
  const int slot = atomicAdd(&storage().listed, 1);
  if (slot < kListCapacity) storage().list[slot] = key;
  return slot >= kListCapacity;
}

QK_DEVICE_CALL Key find_cut_in_list(Search search, int count) {
  return find_cut(storage().select, search, row_masses(), storage().list, count);
}

// Of the survivors that one thread has seen.
struct Tally {
  Standing leader;
  uint64_t mass = 0;
};

template <class T>
QK_DEVICE void write_winner(const Row<T>& row, const Masses& masses, const Tally& tally) {
  const uint32_t id = new_race().id_at(tally.leader);
  *storage().id = id;
  if (storage().logprob) *storage().logprob = masses.logprob(row[id], tally.mass);
}

// Adds the first `count` listed tokens, from `floor` up, to the tallies, and writes the winner.
template <class T>
QK_DEVICE_CALL void finish(Row<T> row, Team team, Tally tally, Key floor, int count) {
  const bool with_mass = storage().logprob;
  for (int i = threadIdx.x; i < count; i += kThreads) {
    const Key key = storage().list[i];
    if (key < floor || key < min_p_floor(rule(), row_masses())) continue;
    tally.leader.include(new_race().standing(score_of(key), id_of(key)));
    if (with_mass) tally.mass += row_masses()(score_of(key));
  }
  team.contribute(storage().leader_boxes, tally.leader);
  if (with_mass) team.contribute(storage().mass_boxes, tally.mass);
  team.sync();
  if (warp() > 0) return;
  tally.leader = team.combined(storage().leader_boxes);
  if (with_mass) tally.mass = team.combined(storage().mass_boxes);
  if (team.leads()) write_winner(row, row_masses(), tally);
}

}  // namespace qk::sampling
