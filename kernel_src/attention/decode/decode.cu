// Attention for rows that are few, or each of another sequence.
//
// A block streams one piece of a row through shared memory, for one key-value head. Some warps load
// and the others attend, so that neither waits for the other's instructions. The cache is read
// once, and that read bounds the speed. A second kernel folds the spans of rows that were split,
// except in a decoding step of few rows.
#include <algorithm>

#include "attention/decode/attend.cuh"
#include "attention/decode/fold.cuh"
#include "attention/decode/load.cuh"
#include "attention/kernels.cuh"
#include "common/launch.cuh"

namespace qk::attention {
namespace {

using namespace decoding;

constexpr int kBlocksPerMultiprocessor = 2;

constexpr int kStageBytes = Tile<F16, kMaxHeadDim>::kBytes;

template <class T>
struct Storage {
  union {
    Exchange<T> exchange;
    LastArrival arrival;
  };
  Band::Storage band;
  Barrier block;
  typename Stages<T>::Barriers barriers[kEarlyStages];
};

constexpr int kFixedBytes = round_up(sizeof(Storage<F16>), 128);

// A block that is alone on its multiprocessor may take several pieces, and leaves registers for a
// block that folds. Otherwise each piece has a block.
template <class T, bool kIsAlone, bool kAppends>
__global__ void __launch_bounds__(kThreads + kIsAlone * kMaxHeadDim,
                                  kIsAlone ? 1 : kBlocksPerMultiprocessor)
    decode_attention(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) char shared[];
  auto& storage = *reinterpret_cast<Storage<T>*>(shared);
  constexpr bool kFolds = kIsAlone && kAppends;
  if (!kFolds || !params.defers_next) ptx::allow_next_kernel();
  if (kAppends) NewToken<T>::prefetch_weights(params.args.append);
  if (threadIdx.x == 0) {
#pragma unroll
    for (int i = 0; i < (kFolds ? kEarlyStages : kStreamingStages); ++i) {
      auto& stage = storage.barriers[i];
      stage.full.init(kLoadingWarps * kWarpSize), stage.empty.init(kAttendingWarps * kWarpSize);
    }
  }
  BlockSync sync(storage.block);
  Stages<T> stages(shared + kFixedBytes, storage.barriers, params.stages);
  const int first_index = int(blockIdx.x) / params.head_blocks;
  const int head_block = blockIdx.x - first_index * params.head_blocks.value;
  const int kv_head = head_block / params.blocks_per_group;
  const int first_in_group = (head_block - kv_head * params.blocks_per_group.value) * kBlockHeads;
  const bool loads = warp_uniform(warp_index()) >= kAttendingWarps;
  const Piece& piece = storage.band.piece;

  // The work is cut before the wait, and again if the kernel before has changed the lengths. A
  // block that is alone has nothing to hide that check behind, so it starts on its guess.
  bool is_guess = !kAppends;
  const auto was_stale = [&](const Band& band) {
    is_guess = false;
    __syncthreads();
    return band.was_stale();
  };
#pragma unroll 1
  for (int index = first_index;;) {
    Band band(params, storage.band, sync);
    const int pieces = band.cut(index);
    bool is_current = true;
    if (is_guess) {
      if (kIsAlone && loads && index < pieces)
        Loader<T, kAppends>(params.args, piece, kv_head).prefetch();
      ptx::wait_for_previous_kernel();
      if (!loads) band.check(), is_current = !band.was_stale();
      if (!kIsAlone && was_stale(band)) continue;
    }
    if (blockIdx.x + index == 0 && !kFolds) band.publish_splits();
    if (index < pieces && loads) {
      Loader<T, kAppends>(params.args, piece, kv_head).run(stages, /*is_early=*/kFolds);
    } else if (index < pieces) {
      Attender<T, kAppends>(params, piece, stages, storage.exchange, kv_head, first_in_group)
          .run(/*stores=*/is_current);
      if (kFolds && piece.split.spans) {
        const int group = params.args.shape.group();
        fold_if_last<T>(params, piece, head_block, kv_head * group + first_in_group,
                        min(group - first_in_group, kBlockHeads), storage.arrival);
      }
    }
    const bool is_stale = kIsAlone && is_guess && was_stale(band);
    if (kIsAlone) sync.warps_have_parted();
    if (is_stale) continue;
    index += int(gridDim.x) / params.head_blocks;
    if (!kIsAlone || index >= pieces) return ptx::wait_for_previous_kernel();
  }
}

// Enough to fill any GPU many times over. Rows beyond them are attended to whole.
constexpr int kSpareSpans = 2048;
// In a large batch, rows of up to this many spans end so evenly that none need be split.
constexpr int kShortRow = 4;
// Where blocks come in waves, the last ones must be short: this many make a multiprocessor's share.
constexpr int kMostPiecesInShare = 3;

struct Plan {
  Params params;
  LaunchShape shape{{}, kThreads};
  bool is_alone;
  int64_t partial_bytes = 0, split_bytes = 0;  // none if no row can be split

  Plan(const AttentionArgs& args, const Gpu& gpu) : params{args, Scale(args.scale)} {
    params.blocks_per_group = Divisor(ceil_div(args.shape.group(), kBlockHeads));
    const int head_blocks = args.shape.kv_heads * params.blocks_per_group.value;
    params.head_blocks = Divisor(head_blocks);
    const int spans = ceil_div(args.batch.capacity, kSpan);
    const int rows = std::min(args.batch.rows, kBandRows),
              bands = ceil_div(args.batch.rows, kBandRows);
    const int waves = ceil_div(args.batch.rows * head_blocks, gpu.multiprocessors);

    is_alone = waves == 1;
    const int in_share = std::min(waves, kMostPiecesInShare);
    const int shares = std::max(in_share * gpu.multiprocessors / head_blocks / bands, 1);
    params.piece_per_span = 1.0f / shares;
    params.least_piece = std::clamp(waves / kBlocksPerMultiprocessor / 2, 1, kShortRow);
    const int most_pieces = rows * ceil_div(spans, params.least_piece);
    const int blocks = std::min(most_pieces, is_alone ? shares : rows + shares) * head_blocks;
    shape.grid = dim3(blocks, bands);
    const bool is_early = is_alone && args.appends();
    params.stages = std::min((gpu.shared_bytes_per_block - kFixedBytes) / kStageBytes,
                             is_early ? kEarlyStages : kStreamingStages);
    // The next product's loads slow this kernel's first steps. One whose weights fit in shared
    // memory has time enough after those.
    params.defers_next =
        args.next_weight_bytes < int64_t(gpu.multiprocessors) * gpu.preloadable_bytes();
    shape.shared_bytes = kFixedBytes + params.stages * kStageBytes;
    // Two blocks on one multiprocessor would take twice as long while another stands idle.
    if (is_alone) shape.shared_bytes = std::max(shape.shared_bytes, gpu.unshared_bytes());
    if (spans > params.least_piece) {
      params.room = std::min(rows * spans, 2 * rows + kSpareSpans / bands);
      partial_bytes = int64_t(bands) * params.room * args.shape.q_heads * sizeof(Partial);
      split_bytes = args.batch.rows * sizeof(Split);
    }
  }
};

template <class T, bool kAppends>
void launch_decode(const Plan& plan, const Stream& stream) {
  const Params& params = plan.params;
  plan.is_alone ? launch<decode_attention<T, true, kAppends>>(plan.shape, stream, params)
                : launch<decode_attention<T, false, kAppends>>(plan.shape, stream, params);
  if (!params.splits || (plan.is_alone && kAppends)) return;
  const int rows = params.args.batch.rows;
  const int blocks = stream.gpu.multiprocessors * (plan.is_alone ? 1 : kFoldBlocks);
  const int heads = std::clamp(blocks / rows, 1, params.args.shape.q_heads);
  launch<fold_spans<T>>({dim3(rows, heads), kMaxHeadDim}, stream, params);
}

}  // namespace

int64_t decode_scratch_bytes(const AttentionArgs& args, const Gpu& gpu) {
  const Plan plan(args, gpu);
  return plan.partial_bytes + plan.split_bytes;
}

void decode(const AttentionArgs& args, void* scratch, const Stream& stream) {
  Plan plan(args, stream.gpu);
  if (plan.split_bytes > 0) {
    plan.params.partials = static_cast<Partial*>(scratch);
    plan.params.splits = reinterpret_cast<Split*>(static_cast<char*>(scratch) + plan.partial_bytes);
  }
  dispatch_half(args.shape.dtype, [&](auto type) {
    using T = decltype(type);
    args.appends() ? launch_decode<T, true>(plan, stream) : launch_decode<T, false>(plan, stream);
  });
}

}  // namespace qk::attention
