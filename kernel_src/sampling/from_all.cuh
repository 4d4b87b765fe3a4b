// The draw with no filter, in one pass: the race runs while the row is read.
//
// For a log-probability that pass also sums each group's probabilities, in fp32 and in a fixed
// order. The groups' sums are then added as integers, so the total has the same bits however many
// blocks share the row.
#pragma once

#include "sampling/draw.cuh"

namespace qk::sampling {

// `few` are from row.read_few().
template <bool kFromProbs, class T>
QK_DEVICE void draw_from_all(const Row<T>& row, const Team& team, const typename Row<T>::Few& few) {
  SharedRace race(few, kFromProbs, [](float, uint32_t) { return true; });
  Extremes own;
  row.scan(
      team,
      [&](int, const Extremes& group) {
        // No logit is too low, and not asking saves an instruction for each.
        own.include(kFromProbs ? group : Extremes{group.best});
        race.share();
      },
      [&](float score, uint32_t id) { return race.may_lead(score, id); },
      [&](float score, uint32_t id) { race.enter(score, id); });
  team.contribute(storage().extremes_boxes, own);
  team.contribute(storage().leader_boxes, race.leader);
  team.sync();
  if (warp() > 0) return;
  const Extremes extremes = team.combined(storage().extremes_boxes);
  const uint32_t id = race.id_at(team.combined(storage().leader_boxes));
  const bool good = rule().valid && can_draw(extremes, kFromProbs);
  if (team.leads()) *storage().id = good ? int64_t(id) : kNoToken;
}

// Sums a group's probabilities, relative to the best logit so far.
class GroupSum {
 public:
  QK_DEVICE explicit GroupSum(float temperature) : masses_(-FLT_MAX, temperature) {}

  QK_DEVICE void allow_for(float logit) {
    const float before = masses_.best();
    masses_.set_best(fmaxf(before, logit));
    earlier_ = (earlier_ + latest_) * masses_.ratio(before);
    latest_ = 0;
  }

  QK_DEVICE void add(float logit) { latest_ += masses_.ratio(logit); }
  QK_DEVICE GroupWeight weight() const { return {masses_.best(), earlier_ + latest_}; }

 private:
  Masses masses_;
  float earlier_ = 0, latest_ = 0;  // apart, so that long groups lose few digits
};

// The same for logits, with the log-probability if it is wanted.
template <class T>
QK_DEVICE_CALL void draw_and_weigh_all(Row<T> row, Team team) {
  SharedRace race(row.read_few(), /*from_probs=*/false, [](float, uint32_t) { return true; });
  const GroupSum empty(rule().temperature);
  GroupSum sum = empty;
  Extremes own;
  row.with_fixed_groups().scan(
      team,
      [&](int piece, const Extremes&) {
        *team.in_block(&storage().group_weights[piece][lane()], 0) = sum.weight();
        sum = empty;
        race.share();
      },
      [&](float score, uint32_t id) { return sum.add(score), race.may_lead(score, id); },
      [&](float score, uint32_t id) { race.enter(score, id); },
      [&](float best) { own.include({ordinal_of(best)}), sum.allow_for(best); });
  team.contribute(storage().extremes_boxes, own);
  team.contribute(storage().leader_boxes, race.leader);
  team.sync();
  if (team.rank > 0) return;
  const Extremes extremes = team.combined(storage().extremes_boxes);
  if (!check_row(team, extremes)) return;

  const Masses masses(from_ordinal(extremes.best), rule().temperature);
  uint64_t mass = 0;
  row.for_each_piece([&](int piece) {
    const GroupWeight group = storage().group_weights[piece][lane()];
    mass += Masses::of_ratio(group.sum * masses.ratio(group.best));
  });
  Team::block().contribute(storage().mass_boxes, mass);
  if (warp() > 0) return;
  __syncwarp();
  const Tally tally{team.combined(storage().leader_boxes),
                    Team::block().combined(storage().mass_boxes)};
  if (team.leads()) write_winner(row, masses, tally);
}

}  // namespace qk::sampling
