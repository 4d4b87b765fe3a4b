// Chooses attention's kernel, and cuts ragged queries into tiles for those that take many rows.
#include <algorithm>

#include "attention/kernels.cuh"
#include "common/launch.cuh"
#include "common/ptx/grid.cuh"
#include "common/vector.cuh"
#include "common/warp.cuh"

namespace qk {
namespace attention {
namespace {

// Up to here, reading a long context again for each row beats leaving most of the GPU idle.
constexpr int kFewRows = 16;

bool is_decode(const AttentionArgs& args) {
  return args.shape.suits_tensor_cores() && args.batch.rows <= std::max(args.batch.size, kFewRows);
}

int queries_per_tile(const AttentionArgs& args, const Gpu& gpu) {
  if (!args.shape.suits_tensor_cores()) return kGeneralQueries;
  // The copy engine's coordinates have 32 bits.
  const bool is_addressable = args.cache.end_page - args.cache.first_page <= INT32_MAX;
  return gpu.runs_hopper_kernels() && is_addressable ? kHopperQueries : kPortableQueries;
}

// Each sequence's last tile may be short. Allowing one more for each tells where a sequence's tiles
// start without counting those before.
int count_tiles(const AttentionArgs& args, int size) {
  return args.batch.rows * args.shape.group() / size + args.batch.size;
}

QK_DEVICE int first_tile_of(const Tiling& tiling, int b) {
  const Batch& batch = tiling.args.batch;
  const int row = int(min(max(batch.first_row_of(b), int64_t(0)), int64_t(batch.rows)));
  return row * tiling.group.value / tiling.size + b;
}

QK_DEVICE int owner_of_tile(const Tiling& tiling, int index) {
  return tiling.args.batch.last_that([&](int b) { return first_tile_of(tiling, b) <= index; });
}

// Whether tiles hold the row's queries. With query_starts out of order, they may not.
QK_DEVICE bool is_tiled(const Tiling& tiling, int row) {
  const Sequence sequence = tiling.args.batch.owner_of(row);
  const int first = first_tile_of(tiling, sequence.index);
  const int last = first + (sequence.rows * tiling.group.value - 1) / tiling.size;
  return sequence.is_valid() && owner_of_tile(tiling, first) == sequence.index &&
         owner_of_tile(tiling, last) == sequence.index;
}

template <class T>
QK_DEVICE void fill_with_nan(T* head, int head_dim) {
  for (int i = lane_index(); i < head_dim; i += kWarpSize) head[i] = from_float<T>(NAN);
}

constexpr int kWarps = 4;

// A warp describes one tile, and looks after its share of the rows that no tile holds.
template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    cut_queries(const __grid_constant__ Tiling tiling) {
  const AttentionArgs& args = tiling.args;
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  const int index = blockIdx.x * kWarps + warp_index();
  if (index >= tiling.tile_count) return;
  if (index == 0 && lane_index() == 0) *tiling.claimed = 0;

  const Sequence sequence = args.batch[owner_of_tile(tiling, index)];
  const int place = index - first_tile_of(tiling, sequence.index);
  const int queries = sequence.is_valid() ? sequence.rows * tiling.group.value : 0;
  QueryTile tile{sequence};
  if (place >= 0 && place < ceil_div(queries, tiling.size)) {
    tile.first = place * tiling.size, tile.count = min(queries - tile.first, tiling.size);
  }
  if (!__all_sync(kAllLanes, args.batch.has_pages(args.cache, sequence, lane_index(), kWarpSize))) {
    for (; tile.count > 0; --tile.count) {
      for (int kv_head = 0; kv_head < args.shape.kv_heads; ++kv_head) {
        fill_with_nan(tiling.head_of<T>(args.out, tile, kv_head, tile.count - 1),
                      args.shape.head_dim);
      }
    }
  }
  if (lane_index() == 0) tiling.tiles[index] = tile;

  for (int64_t first = int64_t(index) * kWarpSize; first < args.batch.rows;
       first += int64_t(tiling.tile_count) * kWarpSize) {
    const int row = int(first) + lane_index();
    unsigned left_out = __ballot_sync(kAllLanes, row < args.batch.rows && !is_tiled(tiling, row));
    for (; left_out; left_out &= left_out - 1) {
      for (int head = 0; head < args.shape.q_heads; ++head) {
        fill_with_nan(args.out.at<T>(first + __ffs(left_out) - 1, head), args.shape.head_dim);
      }
    }
  }
}

}  // namespace
}  // namespace attention

bool attention_cuda_appends(const AttentionArgs& args, const Gpu& gpu) {
  return args.shape.suits_tensor_cores() && !args.batch.query_starts && args.append.fp32_rope &&
         gpu.multiprocessors <= kArrivalCounters;
}

int64_t attention_scratch_bytes(const AttentionArgs& args, const Gpu& gpu) {
  using namespace attention;
  if (is_decode(args)) return decode_scratch_bytes(args, gpu);
  return count_tiles(args, queries_per_tile(args, gpu)) * sizeof(QueryTile) + sizeof(int);
}

void attention_cuda(const AttentionArgs& args, void* scratch, const Stream& stream) {
  using namespace attention;
  if (is_decode(args)) return decode(args, scratch, stream);
  const int size = queries_per_tile(args, stream.gpu), count = count_tiles(args, size);
  QueryTile* tiles = static_cast<QueryTile*>(scratch);
  const Tiling tiling{args,  Divisor(args.shape.group()),          size, count,
                      tiles, reinterpret_cast<int*>(tiles + count)};
  dispatch_float(args.shape.dtype, [&](auto type) {
    launch<cut_queries<decltype(type)>>({unsigned(ceil_div(count, kWarps)), kWarps * kWarpSize},
                                        stream, tiling);
  });
  if constexpr (kHasHopperKernels) {
    if (size == kHopperQueries) return prefill_sm90(tiling, stream);
  }
  size == kPortableQueries ? prefill_portable(tiling, stream) : attend_in_general(tiling, stream);
}

}  // namespace qk
