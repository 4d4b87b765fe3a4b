// A cluster of blocks draws from each row, in one launch and with no scratch memory.
//
// All of them read the row once. With no filter the race runs during that read. Otherwise it fills
// in the table of groups, from which the first block alone finishes a modest top-k (from_list.cuh),
// and the cluster any other filter (from_row.cuh).
#include <algorithm>

#include "common/launch.cuh"
#include "sampling/from_list.cuh"
#include "sampling/from_row.cuh"

namespace qk {
namespace sampling {
namespace {

struct Params {
  SamplingArgs args;
  int pieces, piece_vectors;
};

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
  if (threadIdx.x < kSquads) storage().squad_best[threadIdx.x] = 0;
  if (threadIdx.x == 0) storage().listed = storage().wanted_count = storage().lead_to_beat = 0;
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

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    sample_filtered(const __grid_constant__ Params params) {
  const SamplingArgs& args = params.args;
  const Team team = Team::cluster();
  const Row<T> row = begin<T>(params);

  Extremes own;
  row.scan(
      team, [](float, uint32_t) { return false; }, [](float, uint32_t) {},
      [&](int piece, const Extremes& group) {
        own.include(group);
        // A bad score anywhere shows as a bad best score.
        const uint32_t best = is_too_low(group.worst, args.from_probs) ? UINT32_MAX : group.best;
        storage().groups[piece][lane()] = best;
        if (team.rank > 0) *team.in_block(&storage().groups[piece][lane()], 0) = best;
      });
  team.sync();

  const auto is_good = [&](const Extremes& extremes) {
    const bool good = rule().valid && can_draw(extremes, args.from_probs);
    if (!good && team.leads()) write_no_draw(storage().id, storage().logprob);
    return good;
  };
  if (rule().top_k > 0 && rule().top_k <= kMaxListedTopK) {
    if (team.rank > 0) return;
    find_bound(row);
    const uint32_t best = storage().best;
    if (is_good({best, best})) draw_from_list(row, args.vocabulary);
    return;
  }
  team.contribute(storage().extremes_boxes, own);
  team.sync();
  const Extremes extremes = team.combined(storage().extremes_boxes);
  if (!is_good(extremes)) return;
  const Key floor =
      higher(lowest_drawable(args.from_probs), make_key(extremes.worst, args.vocabulary));
  if (threadIdx.x == 0) storage().best = extremes.best;
  __syncthreads();
  draw_from_row(row, team, floor);
}

template <class T, bool kFromProbs>
__global__ void __launch_bounds__(kThreads, 1)
    sample_unfiltered(const __grid_constant__ Params params) {
  const Team team = Team::cluster();
  const Row<T> row = begin<T>(params);
  const auto few = row.read_few();
  __syncthreads();

  SharedRace race(few, kFromProbs, [](float, uint32_t) { return true; });
  Extremes own;
  row.scan(
      team, [&](float score, uint32_t id) { return race.may_lead(score, id); },
      [&](float score, uint32_t id) { race.enter(score, id); },
      [&](int, const Extremes& group) {
        // No logit is too low, and not asking saves an instruction for each.
        own.include(kFromProbs ? group : Extremes{group.best, UINT32_MAX});
        race.share();
      });
  team.contribute(storage().extremes_boxes, own);
  team.contribute(storage().leader_boxes, race.leader);
  team.sync();
  if (warp() > 0) return;
  const Extremes extremes = team.combined(storage().extremes_boxes);
  const uint32_t id = race.id_at(team.combined(storage().leader_boxes));
  const bool good = rule().valid && can_draw(extremes, kFromProbs);
  if (team.leads()) *storage().id = good ? int64_t(id) : -1;
}

// Whether the host can tell that no row has a filter.
bool is_unfiltered(SamplingArgs args) {
  if (args.logprobs || args.temperature.data || args.top_k.data || args.top_p.data ||
      args.min_p.data) {
    return false;
  }
  args.seed = args.offset = {};
  const Rule rule = rule_for(args, 0);
  return rule.top_k == 0 && rule.top_p == 1 && rule.min_p == 0;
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
  dispatch_float(args.dtype, [&](auto type) {
    using T = decltype(type);
    const Params params{args, Row<T>::count_pieces(args.vocabulary),
                        Row<T>::vectors_per_piece(args.vocabulary)};
    const int cluster = blocks_per_row(args.rows, params.pieces, stream.gpu);
    const LaunchShape shape{unsigned(args.rows * cluster), kThreads, sizeof(Storage), cluster};
    if (!is_unfiltered(args)) return launch<sample_filtered<T>>(shape, stream, params);
    args.from_probs ? launch<sample_unfiltered<T, true>>(shape, stream, params)
                    : launch<sample_unfiltered<T, false>>(shape, stream, params);
  });
}

}  // namespace qk
