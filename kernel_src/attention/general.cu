// Attention without the tensor cores, for fp32 and for heads of any size. It serves few rows and
// many alike, and so needs no order in common with the other kernels.
//
// A block takes 16 queries of one key-value head, four for each warp, and up to 128 columns of the
// result. A lane has one key for the scores, and four columns for the values. Shared memory's
// bandwidth bounds the speed.
#include "attention/kernels.cuh"
#include "attention/order.cuh"
#include "common/launch.cuh"
#include "common/ptx/grid.cuh"

namespace qk::attention {
namespace {

constexpr int kOwnQueries = 4, kWarps = kGeneralQueries / kOwnQueries;
constexpr int kKeys = kWarpSize;
constexpr int kOwnColumns = 4, kColumns = kOwnColumns * kWarpSize;

// The padding puts the same columns of different rows in different banks.
using Row = float[kColumns + kOwnColumns];

// Fills `rows` from column `first` on. head_of(row) is null for a row that does not exist.
template <class T, int kRows, class HeadOf>
QK_DEVICE void load_rows(Row (&rows)[kRows], int first, int head_dim, HeadOf head_of) {
  float loaded[kRows / kWarps][kOwnColumns];
#pragma unroll
  for (int r = 0; r < kRows / kWarps; ++r) {
    const T* head = head_of(r * kWarps + warp_index());
#pragma unroll
    for (int i = 0; i < kOwnColumns; ++i) {
      const int column = first + i * kWarpSize + lane_index();
      loaded[r][i] = head && column < head_dim ? to_float(head[column]) : 0.0f;
    }
  }
#pragma unroll
  for (int r = 0; r < kRows / kWarps; ++r) {
#pragma unroll
    for (int i = 0; i < kOwnColumns; ++i) {
      rows[r * kWarps + warp_index()][i * kWarpSize + lane_index()] = loaded[r][i];
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    general_attention(const __grid_constant__ Tiling tiling) {
  __shared__ __align__(kVectorBytes) Row queries[kGeneralQueries], keys[kKeys], values[kKeys];
  __shared__ __align__(kVectorBytes) float weights[kWarps][kKeys][kOwnQueries];
  const AttentionArgs& args = tiling.args;
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  const QueryTile work = tiling.tiles[tiling.tile_count - 1 - blockIdx.x];
  if (work.count == 0) return;
  const int kv_head = blockIdx.y, first_column = blockIdx.z * kColumns;
  const int first_query = warp_index() * kOwnQueries, head_dim = args.shape.head_dim;
  const int context = tiling.longest_context(work);

  float tops[kOwnQueries], totals[kOwnQueries] = {}, sums[kOwnQueries][kOwnColumns] = {};
  for (float& top : tops) top = -FLT_MAX;
  for (int first_key = 0; first_key < context; first_key += kKeys) {
    const auto load_cached = [&](Row(&rows)[kKeys], const Heads& cache, int first) {
      load_rows<T>(rows, first, head_dim, [&](int row) -> const T* {
        const int token = first_key + row;
        if (token >= context) return nullptr;
        return cache.at<T>(args.batch.page_of(work.sequence, token), kv_head,
                           args.batch.slot_of(work.sequence, token));
      });
    };

    float scores[kOwnQueries] = {};
    for (int first = 0; first < head_dim; first += kColumns) {
      __syncthreads();
      if (first_key == 0 || head_dim > kColumns) {
        load_rows<T>(queries, first, head_dim, [&](int query) {
          return query < work.count ? tiling.head_of<T>(args.q, work, kv_head, query) : nullptr;
        });
      }
      load_cached(keys, args.cache.keys, first);
      if (first == 0) load_cached(values, args.cache.values, first_column);
      __syncthreads();
#pragma unroll 4
      for (int column = 0; column < min(kColumns, head_dim - first); column += kOwnColumns) {
        const auto key = Vector<float>::load(keys[lane_index()] + column);
#pragma unroll
        for (int q = 0; q < kOwnQueries; ++q) {
          const auto query = Vector<float>::load(queries[first_query + q] + column);
#pragma unroll
          for (int i = 0; i < kOwnColumns; ++i) scores[q] = fmaf(query[i], key[i], scores[q]);
        }
      }
    }

#pragma unroll
    for (int q = 0; q < kOwnQueries; ++q) {
      const bool is_seen = first_key + lane_index() < tiling.context_of(work, first_query + q);
      const float score = is_seen ? __fmul_rn(scores[q], args.scale) : -INFINITY;
      const float top = fmaxf(tops[q], warp_max(score));
      const float shrink = expf(tops[q] - top), weight = expf(score - top);
      tops[q] = top, totals[q] = fmaf(totals[q], shrink, weight);
      for (float& sum : sums[q]) sum = __fmul_rn(sum, shrink);
      weights[warp_index()][lane_index()][q] = weight;
    }
    __syncwarp();

#pragma unroll 4
    for (int key = 0; key < kKeys; ++key) {
      const auto value = Vector<float>::load(values[key] + lane_index() * kOwnColumns);
      const auto weight = Vector<float>::load(weights[warp_index()][key]);
#pragma unroll
      for (int q = 0; q < kOwnQueries; ++q) {
#pragma unroll
        for (int i = 0; i < kOwnColumns; ++i) sums[q][i] = fmaf(weight[q], value[i], sums[q][i]);
      }
    }
  }

#pragma unroll
  for (int q = 0; q < kOwnQueries; ++q) {
    const float total = warp_sum(totals[q]);
    T* head = tiling.head_of<T>(args.out, work, kv_head, first_query + q);
#pragma unroll
    for (int i = 0; i < kOwnColumns; ++i) {
      const int column = first_column + lane_index() * kOwnColumns + i;
      if (first_query + q < work.count && column < head_dim) {
        head[column] = from_float<T>(sums[q][i] / total);
      }
    }
  }
}

}  // namespace

void attend_in_general(const Tiling& tiling, const Stream& stream) {
  const AttentionShape& shape = tiling.args.shape;
  const dim3 grid(tiling.tile_count, shape.kv_heads, ceil_div(shape.head_dim, kColumns));
  dispatch_float(shape.dtype, [&](auto type) {
    launch<general_attention<decltype(type)>>({grid, kWarps * kWarpSize}, stream, tiling);
  });
}

}  // namespace qk::attention
