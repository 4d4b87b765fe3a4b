// Attention for many rows on Hopper.
//
// Blocks are persistent, and claim 128 queries of one key-value head at a time, long contexts
// first. One warpgroup feeds shared memory: a warp for keys and one for values, through the copy
// engine, and two for queries. Two warpgroups hold 64 queries each in registers. They take turns at
// the tensor cores, which bound the speed, and each weighs a tile while the one before is added.
#include <algorithm>
#include <numeric>

#include "attention/barrier.cuh"
#include "attention/queries.cuh"
#include "common/launch.cuh"
#include "common/ptx/grid.cuh"
#include "common/ptx/tma.cuh"
#include "common/ptx/wgmma.cuh"
#include "common/tensor_map.cuh"

namespace qk::attention {
namespace {

constexpr int kGroupWarps = 4;
constexpr int kConsumerWarps = kHopperQueries / kWarpRows, kQueryWarps = 2;
constexpr int kThreads = (kGroupWarps + kConsumerWarps) * kWarpSize;
constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;
constexpr int kStages = 2;

// A tile lies in panels of 64 columns, the widest that the copy engine swizzles.
constexpr int kPanelColumns = 64, kPanelRowBytes = 128, kPanelBytes = kTile * kPanelRowBytes;

struct Params {
  CUtensorMap keys, values;
  Tiling tiling;
  Scale scale;
  int box_rows;  // tokens of one copy, which lie in one page
  // The key-value heads take their turns in sections, so that L2 holds what the blocks share.
  Divisor section_heads, section_size;
};

struct Work {
  QueryTile queries;  // empty once all is done
  int kv_head;
  int tiles;
};

// The block's n-th tile goes to stage n % kStages.
struct Ring {
  Barrier full[kStages], empty[kStages];

  QK_DEVICE void init() {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(1), empty[stage].init(kConsumerWarps);
    }
  }

  static QK_DEVICE int stage_of(unsigned n) { return n % kStages; }
  static QK_DEVICE int round_of(unsigned n) { return n / kStages; }
  QK_DEVICE void await_full(unsigned n) { full[stage_of(n)].wait(round_of(n)); }
  QK_DEVICE void await_empty(unsigned n) { empty[stage_of(n)].wait(round_of(n) - 1); }
  QK_DEVICE void release(unsigned n) { empty[stage_of(n)].arrive_as_warp(); }
};

template <class T, int kDim>
struct Storage {
  using Own = Queries<T, kDim>;
  using Rows = Tile<T, kDim>;

  char keys[kStages][Rows::kBytes], values[kStages][Rows::kBytes];
  char queries[kConsumerWarps][kWarpRows * Rows::kRowBytes];
  char rooms[kConsumerWarps][Own::kRoomBytes];
  Work work;
  Ring key_ring, value_ring;
  Barrier work_is_claimed, queries_are_here, work_is_taken;
  Barrier last_values_are_here;

  QK_DEVICE void set_up() {
    key_ring.init(), value_ring.init();
    work_is_claimed.init(kWarpSize), queries_are_here.init(kQueryWarps * kWarpSize);
    work_is_taken.init(kThreads - kWarpSize), last_values_are_here.init(1);
    ptx::publish_barrier_init();
  }

  QK_DEVICE Rows queries_of(int warp) const { return {ptx::shared_address(queries[warp])}; }
};

// Each block's first claim is its own index, so that it need not ask.
QK_DEVICE Work claim(const Params& params, bool is_first) {
  const Tiling& tiling = params.tiling;
  for (;; is_first = false) {
    int index = blockIdx.x;
    if (!is_first && lane_index() == 0) index = gridDim.x + atomicAdd(tiling.claimed, 1);
    index = warp_uniform(index);
    const int section = index / params.section_size;
    const int within = index - section * params.section_size.value;
    const int rank = within / params.section_heads;
    const int kv_head = (section - rank) * params.section_heads.value + within;
    if (kv_head >= tiling.args.shape.kv_heads) return {};
    const QueryTile queries = tiling.tiles[tiling.tile_count - 1 - rank];
    if (queries.count > 0)
      return {queries, kv_head, ceil_div(tiling.longest_context(queries), kTile)};
  }
}

// A lane copies one box of one panel. Boxes past the sequence's end bring zeros.
template <int kDim>
QK_DEVICE void load_tile(const Params& params, const CUtensorMap& map, const Work& work, int tile,
                         Ring& ring, unsigned n, char* target, Barrier& landed) {
  constexpr int kPanels = kDim / kPanelColumns;
  static_assert(kPanels * kTile / kOctet <= kWarpSize);
  const AttentionArgs& args = params.tiling.args;
  const Sequence& sequence = work.queries.sequence;
  const int panel = lane_index() % kPanels, row = lane_index() / kPanels * params.box_rows;
  const Octet place =
      find_octet(args.batch, sequence, tile * kTile + row, row < kTile ? sequence.length : 0);
  const int page = place.tokens > 0 ? int(place.page - args.cache.first_page) : -1;
  ring.await_empty(n);
  if (lane_index() == 0) ptx::barrier_arrive_expecting(landed.address(), kPanels * kPanelBytes);
  __syncwarp();
  if (row < kTile) {
    ptx::tma_load(ptx::shared_address(target) + panel * kPanelBytes + row * kPanelRowBytes, map,
                  int4{panel * kPanelColumns, place.slot, work.kv_head, page}, landed.address());
  }
}

template <class T, int kDim>
QK_DEVICE void claim_and_load_keys(const Params& params, Storage<T, kDim>& storage) {
  Ring& ring = storage.key_ring;
  for (unsigned round = 0, n = 0;; ++round) {
    const Work work = claim(params, round == 0);
    storage.work_is_taken.wait(round - 1);
    if (lane_index() == 0) storage.work = work;
    storage.work_is_claimed.arrive();
    if (work.tiles == 0) return;
#pragma unroll 1
    for (int tile = 0; tile < work.tiles; ++tile, ++n) {
      const int stage = Ring::stage_of(n);
      load_tile<kDim>(params, params.keys, work, tile, ring, n, storage.keys[stage],
                      ring.full[stage]);
    }
  }
}

// What follows a sequence in its page may be NaN, which even a weight of zero would spread.
template <int kDim>
QK_DEVICE void clear_rows(char* tile, int first_row, int end_row) {
  for (int panel = 0; panel < kDim / kPanelColumns; ++panel) {
    for (int offset = first_row * kPanelRowBytes + lane_index() * kVectorBytes;
         offset < end_row * kPanelRowBytes; offset += kWarpSize * kVectorBytes) {
      *reinterpret_cast<uint4*>(tile + panel * kPanelBytes + offset) = {};
    }
  }
  ptx::publish_to_tma();
}

template <class T, int kDim>
QK_DEVICE void load_values(const Params& params, Storage<T, kDim>& storage) {
  Ring& ring = storage.value_ring;
  for (unsigned round = 0, n = 0, cleared = 0;; ++round) {
    storage.work_is_claimed.wait(round);
    const Work work = storage.work;
    if (work.tiles == 0) return;
    storage.work_is_taken.arrive();
#pragma unroll 1
    for (int tile = 0; tile < work.tiles; ++tile, ++n) {
      const int stage = Ring::stage_of(n), tokens = work.queries.sequence.length - tile * kTile;
      const int surplus = tokens < kTile ? -tokens & (params.box_rows - 1) : 0;
      load_tile<kDim>(params, params.values, work, tile, ring, n, storage.values[stage],
                      surplus > 0 ? storage.last_values_are_here : ring.full[stage]);
      if (surplus == 0) continue;
      storage.last_values_are_here.wait(cleared++);
      clear_rows<kDim>(storage.values[stage], tokens, tokens + surplus);
      ring.full[stage].arrive_as_warp();
    }
  }
}

template <class T, int kDim>
QK_DEVICE void load_queries(const Params& params, Storage<T, kDim>& storage, int own) {
  for (unsigned round = 0;; ++round) {
    storage.work_is_taken.wait(round - 1);
    storage.work_is_claimed.wait(round);
    const Work work = storage.work;
    storage.work_is_taken.arrive();
#pragma unroll 1
    for (int warp = own; warp < kConsumerWarps && work.tiles > 0; warp += kQueryWarps) {
      Queries<T, kDim>::copy(storage.queries_of(warp), params.tiling, work.queries, work.kv_head,
                             warp * kWarpRows);
    }
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
    storage.queries_are_here.arrive();
    if (work.tiles == 0) return;
  }
}

template <class T, int kDim>
class Consumer {
 public:
  QK_DEVICE Consumer(const Params& params, Storage<T, kDim>& storage, int warp)
      : params_(params), storage_(storage), warp_(warp), warpgroup_(warp / kGroupWarps) {}

  QK_DEVICE void run() {
    if (warpgroup_ == 1) ptx::pass_turn_to(0);
    for (unsigned round = 0;; ++round) {
      storage_.work_is_claimed.wait(round);
      storage_.queries_are_here.wait(round);
      const Work work = storage_.work;
      if (work.tiles == 0) break;
      attend(work);
    }
    if (warpgroup_ == 0) ptx::wait_for_turn(0);
  }

 private:
  using Own = Queries<T, kDim>;

  QK_DEVICE void attend(const Work& work) {
    const int first = warp_ * kWarpRows, tiles = warp_uniform(work.tiles);
    Own queries(storage_.queries_of(warp_), params_.tiling, work.queries, first, params_.scale,
                storage_.rooms[warp_]);
    storage_.work_is_taken.arrive();

    storage_.key_ring.await_full(n_);
    start_scores(queries, n_);
    ptx::wgmma_wait<0>();
    weigh(queries, 0, n_);
    // The loop turns between weighing a tile and waiting for the one before. Anywhere else, the
    // assembler would move that wait first.
#pragma unroll 1
    for (int tile = 0;; ++n_) {
      finish_values(queries, /*any=*/tile > 0);
      queries.make_way(tile);
      round_all_weights();
      if (++tile == tiles) break;
      storage_.key_ring.await_full(n_ + 1);
      ptx::wait_for_turn(warpgroup_);
      start_scores(queries, n_ + 1);
      start_values(queries);
      ptx::pass_turn_to(1 - warpgroup_);
      ptx::wgmma_wait<1>();
      weigh(queries, tile, n_ + 1);
    }
    start_values(queries);
    ++n_;
    finish_values(queries, /*any=*/true);
    queries.store(params_.tiling, work.queries, work.kv_head, first, tiles);
  }

  QK_DEVICE void start_scores(const Own& queries, unsigned n) {
    constexpr int kPanelSteps = kPanelColumns / kStep;
    const uint32_t keys = ptx::wgmma_operand(ptx::shared_address(storage_.keys[Ring::stage_of(n)]));
    ptx::wgmma_begin();
#pragma unroll
    for (int dims = 0; dims < kDim / kStep; ++dims) {
      const int offset = dims / kPanelSteps * kPanelBytes + dims % kPanelSteps * kStep * sizeof(T);
      ptx::wgmma<T, false>(scores_, queries.operands[dims], keys + offset / ptx::kOperandUnit,
                           /*adds=*/dims > 0);
    }
    ptx::wgmma_commit();
  }

  QK_DEVICE void weigh(Own& queries, int tile, unsigned n) {
    ptx::pin(scores_);
    storage_.key_ring.release(n);
    queries.weigh(scores_, tile);
    ptx::pin(scores_);
  }

  QK_DEVICE void round_all_weights() {
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
      round_weights<T>(weights_[step], scores_ + step * kStepElements);
      ptx::pin(weights_[step]);
    }
  }

  QK_DEVICE void start_values(Own& queries) {
    const uint32_t values =
        ptx::wgmma_panels(ptx::shared_address(storage_.values[Ring::stage_of(n_)]), kPanelBytes);
    storage_.value_ring.await_full(n_);
    ptx::pin(queries.sums);
    ptx::wgmma_begin();
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
      ptx::wgmma<T, true>(queries.sums, weights_[step],
                          values + step * kStep * kPanelRowBytes / ptx::kOperandUnit,
                          /*adds=*/true);
    }
    ptx::wgmma_commit();
  }

  QK_DEVICE void finish_values(Own& queries, bool any) {
    ptx::wgmma_wait<0>();
    ptx::pin(queries.sums);
    if (any) storage_.value_ring.release(n_ - 1);
  }

  const Params& params_;
  Storage<T, kDim>& storage_;
  const int warp_, warpgroup_;
  unsigned n_ = 0;  // the block's tile whose values come next
  float scores_[Own::kScores];
  uint32_t weights_[kTileSteps][4];
};

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads, 1)
    prefill_attention_sm90(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) char shared[];
  auto& storage = *reinterpret_cast<Storage<T, kDim>*>(shared);
  ptx::allow_next_kernel();
  if (threadIdx.x == 0) {
    ptx::prefetch_tensor_map(params.keys);
    ptx::prefetch_tensor_map(params.values);
    storage.set_up();
  }
  __syncthreads();
  ptx::wait_for_previous_kernel();
  const int warp = warp_uniform(warp_index());
  if (warp < kGroupWarps) {
    ptx::give_up_registers<kProducerRegisters>();
    if (warp < kQueryWarps) {
      load_queries(params, storage, warp);
    } else if (warp == kQueryWarps) {
      claim_and_load_keys(params, storage);
    } else {
      load_values(params, storage);
    }
  } else {
    ptx::take_registers<kConsumerRegisters>();
    Consumer<T, kDim>(params, storage, warp - kGroupWarps).run();
  }
}

CUtensorMap tensor_map(const AttentionArgs& args, const Heads& heads, int box_rows) {
  const Cache& cache = args.cache;
  const cuuint64_t sizes[] = {cuuint64_t(args.shape.head_dim), cuuint64_t(cache.page_size),
                              cuuint64_t(args.shape.kv_heads),
                              cuuint64_t(cache.end_page - cache.first_page)};
  const cuuint64_t strides[] = {heads.slot_stride * sizeof(F16), heads.head_stride * sizeof(F16),
                                heads.outer_stride * sizeof(F16)};
  const cuuint32_t box[] = {kPanelColumns, cuuint32_t(box_rows), 1, 1};
  return encode_tensor_map(heads.at<F16>(cache.first_page, 0), 4, sizes, strides, box,
                           kPanelColumns * sizeof(F16));
}

}  // namespace

void prefill_sm90(const Tiling& tiling, const Stream& stream) {
  // A section needs this much work for the short contexts at its end to even out the long ones.
  constexpr int kWavesInSection = 4;
  const AttentionArgs& args = tiling.args;
  const int kv_heads = args.shape.kv_heads, multiprocessors = stream.gpu.multiprocessors;
  int heads = std::min(ceil_div(kWavesInSection * multiprocessors, tiling.tile_count), kv_heads);
  while (kv_heads % heads != 0) ++heads;
  const int box_rows = args.batch.page_table ? std::gcd(args.cache.page_size, kTile) : kTile;
  check_cuda(cudaSetDevice(stream.gpu.index), "selecting the GPU");
  const Params params{tensor_map(args, args.cache.keys, box_rows),
                      tensor_map(args, args.cache.values, box_rows),
                      tiling,
                      Scale(args.scale),
                      box_rows,
                      Divisor(heads),
                      Divisor(heads * tiling.tile_count)};
  const unsigned blocks = std::min(multiprocessors, tiling.tile_count * kv_heads);
  dispatch_head(args.shape, [&](auto type, auto dim) {
    using T = decltype(type);
    constexpr int kDim = decltype(dim)::value;
    launch<prefill_attention_sm90<T, kDim>>({blocks, kThreads, sizeof(Storage<T, kDim>)}, stream,
                                            params);
  });
}

}  // namespace qk::attention
