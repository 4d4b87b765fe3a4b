// One vectorised pass notes the best score of each block of the row. The k-th best of those bounds
// the k-th best token from below, so a filter reads few blocks again. Each row is on one thread.
#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

#include "common/simd.h"
#include "sampling/filters.h"

namespace qk {
namespace sampling {
namespace {

constexpr int kBlock = 128;

// Fills in the ordinal of each block's best score.
template <class T>
QK_HOST_DEVICE Extremes scan_blocks(const T* scores, int vocabulary, uint32_t* block_best) {
  Extremes row;
  simd::Words worst = simd::Words{} + UINT32_MAX;
  int id = 0;
  for (; id + kBlock <= vocabulary; id += kBlock) {
    simd::Words best{};
    for (int i = id; i < id + kBlock; i += simd::kLanes) {
      const auto bits = simd::Ints(simd::load(scores + i) + 0.0f);
      const auto ordinals = simd::Words(bits) ^ (simd::Words(bits >> 31) | 0x80000000u);
      best = ordinals > best ? ordinals : best;
      worst = ordinals < worst ? ordinals : worst;
    }
    for (int lane = 0; lane < simd::kLanes; ++lane) {
      block_best[id / kBlock] = std::max(block_best[id / kBlock], uint32_t(best[lane]));
    }
  }
  for (int lane = 0; lane < simd::kLanes; ++lane)
    row.worst = std::min(row.worst, uint32_t(worst[lane]));
  for (; id < vocabulary; ++id) {
    const uint32_t ordinal = ordinal_of(to_float(scores[id]));
    block_best[id / kBlock] = std::max(block_best[id / kBlock], ordinal);
    row.worst = std::min(row.worst, ordinal);
  }
  row.best = *std::max_element(block_best, block_best + ceil_div(vocabulary, kBlock));
  return row;
}

QK_CPU_CLONES Extremes scan_row(const SamplingArgs& args, int64_t row, uint32_t* block_best) {
  Extremes extremes;
  dispatch_float(args.dtype, [&](auto type) {
    extremes = scan_blocks(args.scores.at<decltype(type)>(row), args.vocabulary, block_best);
  });
  return extremes;
}

// Narrows a range of keys a digit at a time, by the same rule whether an amount is a count or a
// mass. Returns the key at which the amounts, taken from the top, reach target_of(their total).
template <class ForEach, class Amount, class Target>
Key find_cut(Key low, Key high, ForEach for_each_from, Amount amount_of, Target target_of) {
  constexpr int kDigitBits = 8;
  std::vector<std::pair<Key, uint64_t>> entries;
  uint64_t target = 0;
  for (bool first = true; first || entries.size() > 1; first = false) {
    const int shift = std::max(0, 64 - __builtin_clzll((high - low) | 1) - kDigitBits);
    uint64_t bins[1 << kDigitBits] = {};
    if (first) {
      for_each_from(low, [&](Key key) { bins[(high - key) >> shift] += amount_of(key); });
      const uint64_t total = std::accumulate(std::begin(bins), std::end(bins), uint64_t(0));
      target = target_of(total);
      if (target > total) return low;
    } else {
      for (const auto& [key, amount] : entries) bins[(high - key) >> shift] += amount;
    }
    int bin = 0;
    for (; bins[bin] < target; ++bin) target -= bins[bin];
    high -= Key(bin) << shift;
    low = high - std::min(high - low, (Key(1) << shift) - 1);
    if (first) {
      for_each_from(low, [&](Key key) {
        if (key <= high) entries.emplace_back(key, amount_of(key));
      });
    } else {
      const auto outside = [&](const auto& entry) { return high - entry.first > high - low; };
      entries.erase(std::remove_if(entries.begin(), entries.end(), outside), entries.end());
    }
  }
  return entries[0].first;
}

template <class T>
void sample_row(const SamplingArgs& args, int64_t row) {
  const Rule rule = rule_for(args, row);
  float* logprob = args.logprobs ? args.logprobs + row : nullptr;
  std::vector<uint32_t> block_best(ceil_div(args.vocabulary, kBlock));
  const Extremes extremes = scan_row(args, row, block_best.data());
  if (!rule.valid || !can_draw(extremes, args.from_probs))
    return write_no_draw(args.ids + row, logprob);

  const T* scores = args.scores.at<T>(row);
  const auto for_each_from = [&](Key floor, auto f) {
    for (int start = 0; start < args.vocabulary; start += kBlock) {
      if (make_key(block_best[start / kBlock], start) < floor) continue;
      for (int id = start; id < std::min(start + kBlock, args.vocabulary); ++id) {
        const Key key = key_of(to_float(scores[id]), id);
        if (key >= floor) f(key);
      }
    }
  };
  const Masses masses(from_ordinal(extremes.best), rule.temperature);
  const Key top = make_key(extremes.best, 0);
  Key floor = higher(lowest_drawable(args.from_probs), make_key(extremes.worst, args.vocabulary));
  if (rule.top_k > 0) {
    if (size_t(rule.top_k) <= block_best.size()) {
      std::vector<uint32_t> ranked = block_best;
      const auto kth = ranked.begin() + rule.top_k - 1;
      std::nth_element(ranked.begin(), kth, ranked.end(), std::greater<>());
      floor = higher(floor, make_key(*kth, args.vocabulary));
    }
    floor = find_cut(
        floor, top, for_each_from, [](Key) { return 1; }, [&](uint64_t) { return rule.top_k; });
  }
  if (rule.top_p < 1) {
    floor = find_cut(
        higher(floor, masses.floor()), top, for_each_from,
        [&](Key key) { return masses(score_of(key)); },
        [&](uint64_t total) { return top_p_target(rule.top_p, total); });
  }

  Race race(rule.noise, args.from_probs, rule.temperature);
  Standing leader;
  uint64_t total = 0;
  for_each_from(higher(floor, min_p_floor(rule, masses)), [&](Key key) {
    if (logprob) total += masses(score_of(key));
    if (!race.may_lead(score_of(key), id_of(key))) return;
    leader.include(race.standing(score_of(key), id_of(key)));
    race.set_lead_to_beat(leader.lead);
  });
  const uint32_t id = race.id_at(leader);
  args.ids[row] = id;
  if (logprob) *logprob = masses.logprob(to_float(scores[id]), total);
}

}  // namespace
}  // namespace sampling

void sample_cpu(const SamplingArgs& args, int64_t first_row, int64_t end_row) {
  dispatch_float(args.dtype, [&](auto type) {
    for (int64_t row = first_row; row < end_row; ++row) {
      sampling::sample_row<decltype(type)>(args, row);
    }
  });
}

}  // namespace qk
