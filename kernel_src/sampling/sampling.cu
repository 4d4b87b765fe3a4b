// A cluster of blocks draws from each row, in one launch and with no scratch memory.
//
// All of them read the row once. With no filter that is all (from_all.cuh). Otherwise it fills in
// the table of groups, from which the first block alone finishes a modest top-k (from_list.cuh),
// and the cluster top-p alone (from_candidates.cuh) or anything else (from_row.cuh).
#include <algorithm>

#include "common/launch.cuh"
#include "sampling/from_all.cuh"
#include "sampling/from_candidates.cuh"
#include "sampling/from_list.cuh"
#include "sampling/from_row.cuh"

namespace qk {
namespace sampling {
namespace {

struct Params {
  SamplingArgs args;
  int pieces, piece_vectors;
  bool likely_to_race;  // as far as the host can tell
};

// Whether a row's way of drawing has a first pass of its own, in which the tokens race.
QK_HOST_DEVICE bool races_while_reading(const SamplingArgs& args, const Rule& rule) {
  return !args.from_probs && (rule.keeps_all() || (!args.logprobs && suits_candidates(rule)));
}

// The last thread, whose warp has the least to read, works out the rule: it is in shared memory
// after the next barrier.
template <class T>
QK_DEVICE Row<T> begin(const Params& params) {
  const int64_t index = ptx::cluster_index();
  const SamplingArgs& args = params.args;
  ptx::allow_next_kernel();
  ptx::announce_to_cluster();
  const Row<T> row(args.scores.at<T>(index), args.vocabulary, params.pieces, params.piece_vectors);
  row.prefetch(Team::cluster());
  if (threadIdx.x < kSets) storage().set_maxima[threadIdx.x] = 0;
  if (threadIdx.x == 0) {
    storage().listed = storage().wanted_count = storage().entrant_count = 0;
    storage().lead_to_beat = 0;
  }
  ptx::wait_for_cluster();
  ptx::wait_for_previous_kernel();
  if (threadIdx.x == kThreads - 1) {
    storage().from_probs = args.from_probs;
    storage().id = args.ids + index;
    storage().logprob = args.logprobs ? args.logprobs + index : nullptr;
    storage().rule = rule_for(args, index);
  }
  __syncwarp();
  return row;
}

// The first pass. Fills in this block's part of the table of groups, and all of the first block's.
// Returns the extremes that this thread has seen.
template <class T>
QK_DEVICE Extremes scan_groups(const Row<T>& row, const Team& team, bool from_probs) {
  Extremes own;
  const auto note = [&](int piece, const Extremes& group) {
    own.include(group);
    // A bad score anywhere shows as a bad best score.
    const uint32_t best = is_too_low(group.worst, from_probs) ? kOrdinalOfNan : group.best;
    storage().groups[piece][lane()] = best;
    if (team.rank > 0) *team.in_block(&storage().groups[piece][lane()], 0) = best;
  };
  row.scan(team, note, Ignore());
  return own;
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    sample_filtered(const __grid_constant__ Params params) {
  const SamplingArgs& args = params.args;
  const Team team = Team::cluster();
  const Row<T> row = begin<T>(params);

  // Waiting for the rule takes a microsecond, so a row that may have a top-k starts without it.
  if (params.likely_to_race) __syncthreads();
  Extremes own;
  if (!params.likely_to_race || !races_while_reading(args, rule())) {
    own = scan_groups(row, team, args.from_probs);
    team.sync();
    if (rule().top_k > 0 && rule().top_k <= kMaxListedTopK) {
      if (team.rank > 0) return;
      find_bound(row, storage().groups, rule().top_k, &storage().best);
      const uint32_t best = storage().best;
      if (check_row(team, {best, best})) draw_from_list(row, args.vocabulary);
      return;
    }
  }
  const bool races = races_while_reading(args, rule());
  if (races && rule().keeps_all()) return draw_and_weigh_all(row, team);
  if (races) own = scan_with_leads(row, team);
  team.contribute(storage().extremes_boxes, own);
  team.sync();
  const Extremes extremes = team.combined(storage().extremes_boxes);
  if (!check_row(team, extremes)) return;
  const Key floor =
      higher(lowest_drawable(args.from_probs), make_key(extremes.worst, args.vocabulary));
  if (threadIdx.x == 0) storage().best = extremes.best;
  __syncthreads();
  if (races && draw_from_candidates(row, team)) return;
  draw_from_row(row, team, floor);
}

template <class T, bool kFromProbs>
__global__ void __launch_bounds__(kThreads, 1)
    sample_unfiltered(const __grid_constant__ Params params) {
  const Row<T> row = begin<T>(params);
  const auto few = row.read_few();
  __syncthreads();
  draw_from_all<kFromProbs>(row, Team::cluster(), few);
}

// The rule with only those filters that the host knows every row to have.
Rule common_rule(SamplingArgs args) {
  if (args.temperature.data) args.temperature = {1};
  if (args.top_k.data) args.top_k = {0};
  if (args.top_p.data) args.top_p = {1};
  if (args.min_p.data) args.min_p = {0};
  args.seed = args.offset = {};
  return rule_for(args, 0);
}

bool has_per_row_filters(const SamplingArgs& args) {
  return args.temperature.data || args.top_k.data || args.top_p.data || args.min_p.data;
}

// As many blocks to a row as leaves all rows running at once, and half of each one's warps busy.
int blocks_per_row(int64_t rows, int pieces, const Gpu& gpu) {
  int blocks = std::clamp(pieces / (kWarps / 2), 1, kMaxCluster);
  while (blocks > 1 && gpu.resident_clusters[blocks] < rows) --blocks;
  return blocks;
}

}  // namespace
}  // namespace sampling

void sample_cuda(const SamplingArgs& args, const Stream& stream) {
  using namespace sampling;
  const Rule common = common_rule(args);
  const bool likely_to_race =
      races_while_reading(args, common) && !args.top_k.data && !args.min_p.data;
  const bool is_unfiltered = common.keeps_all() && !has_per_row_filters(args) && !args.logprobs;
  dispatch_float(args.dtype, [&](auto type) {
    using T = decltype(type);
    const Params params{args, Row<T>::count_pieces(args.vocabulary),
                        Row<T>::vectors_per_piece(args.vocabulary), likely_to_race};
    const int cluster = blocks_per_row(args.rows, params.pieces, stream.gpu);
    const LaunchShape shape{unsigned(args.rows * cluster), kThreads, sizeof(Storage), cluster};
    if (!is_unfiltered) return launch<sample_filtered<T>>(shape, stream, params);
    args.from_probs ? launch<sample_unfiltered<T, true>>(shape, stream, params)
                    : launch<sample_unfiltered<T, false>>(shape, stream, params);
  });
}

}  // namespace qk
