// Attention for many rows, on every GPU from sm_80.
//
// A block takes 64 queries of one key-value head, 16 for each warp, through the whole context. The
// next keys arrive while the values are multiplied, and the values while the keys are. Each warp
// reads all of both from shared memory, which bounds the speed together with mma.
#include "attention/queries.cuh"
#include "common/launch.cuh"
#include "common/ptx/grid.cuh"

namespace qk::attention {
namespace {

constexpr int kWarps = kPortableQueries / kWarpRows, kThreads = kWarps * kWarpSize;

struct Params {
  Tiling tiling;
  Scale scale;
};

template <class T, int kDim>
constexpr int kSharedBytes = 2 * Tile<T, kDim>::kBytes + kWarps * Queries<T, kDim>::kRoomBytes;

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads, 2)
    prefill_attention(const __grid_constant__ Params params) {
  using Rows = Tile<T, kDim>;
  using Own = Queries<T, kDim>;
  extern __shared__ __align__(128) char shared[];
  const Tiling& tiling = params.tiling;
  const AttentionArgs& args = tiling.args;
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  const QueryTile work = tiling.tiles[tiling.tile_count - 1 - blockIdx.x];
  if (work.count == 0) return;
  const int kv_head = blockIdx.y, first = warp_index() * kWarpRows;
  const int context = tiling.longest_context(work), tiles = ceil_div(context, kTile);
  char* room = shared + 2 * Rows::kBytes + warp_index() * Own::kRoomBytes;
  const Rows keys{ptx::shared_address(shared)}, values{keys.base + Rows::kBytes};
  const Rows copied{ptx::shared_address(room)};

  const auto start_copy = [&](const Rows& target, const Heads& cache, int tile) {
#pragma unroll
    for (int i = 0; i < kTile / kOctet; i += kThreads / Rows::kVectors) {
      const int octet = i + threadIdx.x / Rows::kVectors;
      const Octet place =
          find_octet(args.batch, work.sequence, tile * kTile + octet * kOctet, context);
      target.copy(octet, threadIdx.x % Rows::kVectors, cache.at<T>(place.page, kv_head, place.slot),
                  cache.slot_stride, place.tokens, args.shape.head_dim);
    }
    ptx::commit_copies();
  };
  const auto await_copies = [] {
    ptx::wait_for_copies<0>();
    __syncthreads();
  };

  Own::copy(copied, tiling, work, kv_head, first);
  start_copy(keys, args.cache.keys, 0);
  await_copies();
  Own queries(copied, tiling, work, first, params.scale, room);
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    start_copy(values, args.cache.values, tile);
    float scores[Own::kScores];
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
      keys.score(scores + step * kStepElements, queries.operands, step);
    }
    await_copies();
    if (tile + 1 < tiles) start_copy(keys, args.cache.keys, tile + 1);
    queries.weigh(scores, tile);
    queries.make_way(tile);
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
      uint32_t weights[4];
      round_weights<T>(weights, scores + step * kStepElements);
#pragma unroll
      for (int dims = 0; dims < kDim / kStep; ++dims) {
        values.add_values(queries.sums + dims * kStepElements, weights, step, dims);
      }
    }
    await_copies();
  }
  queries.store(tiling, work, kv_head, first, tiles);
}

}  // namespace

void prefill_portable(const Tiling& tiling, const Stream& stream) {
  const dim3 grid(tiling.tile_count, tiling.args.shape.kv_heads);
  dispatch_head(tiling.args.shape, [&](auto type, auto dim) {
    using T = decltype(type);
    constexpr int kDim = decltype(dim)::value;
    launch<prefill_attention<T, kDim>>({grid, kThreads, kSharedBytes<T, kDim>}, stream,
                                       Params{tiling, Scale(tiling.args.scale)});
  });
}

}  // namespace qk::attention
