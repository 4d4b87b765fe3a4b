// A warp's 16 queries on their way through the context: all of a prefill but its two products.
#pragma once

#include "attention/kernels.cuh"
#include "attention/tiles.cuh"

namespace qk::attention {

template <class T, int kDim>
class Queries {
 public:
  using Rows = Tile<T, kDim>;
  static constexpr int kSums = kDim / kStep * kStepElements;
  static constexpr int kScores = kTileSteps * kStepElements;
  // The warp's own shared memory, which holds the sums of the spans before this one.
  static constexpr int kRoomBytes = kWarpRows * kDim * sizeof(float);

  // Starts to copy the 16 queries from `first` on.
  static QK_DEVICE void copy(const Rows& target, const Tiling& tiling, const QueryTile& tile,
                             int kv_head, int first) {
    for_each_vector(tiling.args.q, tiling, tile, kv_head, first,
                    [&](int offset, const uint4* vector, bool exists) {
                      ptx::copy_async(target.base + offset, vector, exists);
                    });
  }

  QK_DEVICE Queries(const Rows& copied, const Tiling& tiling, const QueryTile& tile, int first,
                    const Scale& scale, char* room)
      : scale_(scale), room_(room) {
#pragma unroll
    for (int dims = 0; dims < kDim / kStep; ++dims) {
      ptx::load_blocks(operands[dims], copied.square(0, dims));
#pragma unroll
      for (uint32_t& pair : operands[dims]) pair ^= scale.signs;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      contexts_[half] = tiling.context_of(tile, first + row_in(half));
    }
  }

  static QK_DEVICE bool starts_later_span(int tile) { return tile > 0 && tile % kSpanTiles == 0; }

  // Turns a tile's scores into weights. It does not touch `sums`, which may still be adding the
  // tile before.
  QK_DEVICE void weigh(float (&scores)[kScores], int tile) {
    if (__any_sync(kAllLanes, (tile + 1) * kTile > contexts_[0])) mask(scores, tile);
    if (starts_later_span(tile)) end_span();
    float tops[2] = {-INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < kScores; ++i) tops[half_of(i)] = fmaxf(tops[half_of(i)], scores[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      shrinks_[half] = span_[half].raise(warp_max(tops[half], kRowLanes), scale_);
    }
#pragma unroll
    for (int i = 0; i < kScores; ++i) scores[i] = scale_.weight(scores[i], span_[half_of(i)].top);
#pragma unroll
    for (int i = 0; i < 2 * kTileSteps; ++i) {
      span_[i % 2].add(step_sum(scores + i / 2 * kStepElements, i % 2));
    }
  }

  // Readies `sums` for the tile that was last weighed.
  QK_DEVICE void make_way(int tile) {
    if (starts_later_span(tile)) {
      if (tile > kSpanTiles) fold_sums();
#pragma unroll
      for (int i = 0; i < kSums; i += 4) {
        saved_sums(i) = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
        sums[i] = sums[i + 1] = sums[i + 2] = sums[i + 3] = 0;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[i] = __fmul_rn(sums[i], shrinks_[half_of(i)]);
    }
  }

  // After the last of `tiles`. The results pass through the room, and leave as whole vectors.
  QK_DEVICE void store(const Tiling& tiling, const QueryTile& tile, int kv_head, int first,
                       int tiles) {
    end_span();
    if (tiles > kSpanTiles) fold_sums();
    __syncwarp();
    const float inverses[] = {total_[0].inverse(), total_[1].inverse()};
#pragma unroll
    for (int i = 0; i < kSums; i += 2) {
      const int offset = Rows::offset_of(row_in(half_of(i)), i / 4) + column_of(0) * sizeof(T);
      *reinterpret_cast<uint32_t*>(room_ + offset) =
          pack_pair<T>(sums[i] * inverses[half_of(i)], sums[i + 1] * inverses[half_of(i)]);
    }
    __syncwarp();
    for_each_vector(tiling.args.out, tiling, tile, kv_head, first,
                    [&](int offset, uint4* vector, bool exists) {
                      const uint4 result = *reinterpret_cast<const uint4*>(room_ + offset);
                      if (exists) __stcg(vector, result);
                    });
    __syncwarp();
  }

  uint32_t operands[kDim / kStep][4];
  float sums[kSums] = {};

 private:
  // Calls f(offset in Rows, address in `heads`, whether it exists) on this lane's share of the 16
  // heads' vectors.
  template <class F>
  static QK_DEVICE void for_each_vector(const Heads& heads, const Tiling& tiling,
                                        const QueryTile& tile, int kv_head, int first, F f) {
    const auto own_head = reinterpret_cast<uintptr_t>(
        tiling.head_of<T>(heads, tile, kv_head, first + lane_index() % kWarpRows));
    const int vector = lane_index() % Rows::kVectors;
    const int rows = vector * Rows::kLength < tiling.args.shape.head_dim ? tile.count - first : 0;
#pragma unroll
    for (int i = 0; i < kWarpRows; i += kWarpSize / Rows::kVectors) {
      const int row = i + lane_index() / Rows::kVectors;
      uint4* head = reinterpret_cast<uint4*>(__shfl_sync(kAllLanes, own_head, row));
      f(Rows::offset_of(row, vector), head + vector, row < rows);
    }
  }

  QK_DEVICE void mask(float (&scores)[kScores], int tile) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int reach = contexts_[half] - tile * kTile - column_of(0);
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        if (half_of(i) == half && offset_of(i) >= reach) scores[i] = -INFINITY;
      }
    }
  }

  QK_DEVICE void end_span() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      folds_[half] = Fold(total_[half], span_[half].of_whole_row(), scale_);
      span_[half] = {};
    }
  }

  QK_DEVICE float4& saved_sums(int i) const {
    return reinterpret_cast<float4*>(room_)[i / 4 * kWarpSize + lane_index()];
  }

  QK_DEVICE void fold_sums() {
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      const float4 saved = saved_sums(i);
      const float earlier[] = {saved.x, saved.y, saved.z, saved.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i + j] = folds_[half_of(j)](earlier[j], sums[i + j]);
    }
  }

  const Scale& scale_;
  char* const room_;
  int contexts_[2];
  Softmax span_[2], total_[2];
  Fold folds_[2];
  float shrinks_[2];
};

}  // namespace qk::attention
