// The warps that attend to a piece, for the query heads that share a key-value head.
//
// They divide a tile's keys among them for the scores, and the columns for the values. In between,
// they hand each other a span's best scores, and then its weights.
#pragma once

#include "attention/decode/append.cuh"

namespace qk::attention::decoding {

template <class T>
struct Exchange {
  NewToken<T> token;
  uint2 weights[kSpanTiles][kTileSteps][kWarpSize];
  float step_sums[kSpanTiles][kTileSteps][kWarpSize];
  alignas(kVectorBytes) float tops[kBlockHeads][kSpanTiles][kAttendingWarps];
};

template <class T, bool kAppends>
class Attender {
  static_assert(kAttendingWarps == kMaxHeadDim / kStep, "a warp has one step of columns");

 public:
  QK_DEVICE Attender(const Params& params, const Piece& piece, Stages<T>& stages,
                     Exchange<T>& exchange, int kv_head, int first_in_group)
      : params_(params),
        args_(params.args),
        piece_(piece),
        stages_(stages),
        exchange_(exchange),
        head_(kv_head * args_.shape.group() + first_in_group + row_in(0)),
        has_head_(first_in_group + row_in(0) < args_.shape.group()),
        has_pages_(check_pages()) {
    if (kAppends) exchange_.token.prepare(args_.append, piece_, kv_head, first_in_group);
  }

  QK_DEVICE void run(bool stores) {
    ptx::wait_for_previous_kernel();
    kAppends ? load_query(exchange_.token.query(row_in(0)))
             : load_query(args_.q.at<T>(piece_.row, head_));
    if (kAppends) ptx::allow_next_kernel();
    Sums total;
#pragma unroll 1
    for (int span = piece_.first_span; span < piece_.end_span; ++span) {
      const int tiles = piece_.tiles_in(span);
      const int new_token = piece_.context - 1 - span * kSpan;  // past all tiles of earlier spans
      float scores[kSpanTiles][kStepElements];
      score_keys(scores, tiles, piece_.tokens_in(span), new_token);
      ptx::sync_warps(kAttendingWarps);
      const float tops = read_tops();
      weigh(scores, tops);
      ptx::sync_warps(kAttendingWarps);
      const Sums sums = add_values(tiles, tops, new_token);
      if (!stores) continue;
      piece_.split.spans ? store_partial(sums, span) : fold(total, sums);
    }
    if (stores && !piece_.split.spans) store_result(total);
  }

 private:
  // A query's results so far, for this warp's columns.
  struct Sums {
    Softmax softmax;
    float columns[kStepElements] = {};
  };

  QK_DEVICE void load_query(const T* query) {
#pragma unroll
    for (int dims = 0; dims < kMaxHeadDim / kStep; ++dims) {
      const bool exists = has_head_ && dims * kStep < args_.shape.head_dim;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const T* pair = query + dims * kStep + column_of(4 * i);
        query_[dims][i] =
            (exists ? *reinterpret_cast<const uint32_t*>(pair) : 0) ^ params_.scale.signs;
      }
    }
  }

  // A row's last piece looks at all pages of its sequence. This is one warp's share of them.
  QK_DEVICE bool check_pages() const {
    if (!piece_.is_last()) return true;
    return __all_sync(kAllLanes, args_.batch.has_pages(args_.cache, piece_.sequence, threadIdx.x,
                                                       kAttendingWarps * kWarpSize));
  }

  // The keys are mma's 16 rows and the heads its 8 columns, so that none of it is idle.
  QK_DEVICE void score_keys(float (&scores)[kSpanTiles][kStepElements], int tiles, int tokens,
                            int new_token) {
    float by_key[kSpanTiles][4] = {};
#pragma unroll
    for (int tile = 0; tile < kSpanTiles && tile < tiles; ++tile) {
      const auto stage = stages_.await_full();
      if (kAppends && new_token / kStep == tile * kTileSteps + warp_index()) {
        exchange_.token.fill_in(NewToken<T>::kKey, stage, new_token % kTile, 0, stage.kVectors,
                                args_.shape.head_dim);
      }
#pragma unroll
      for (int dims = 0; dims < kMaxHeadDim / kStep; ++dims) {
        uint32_t keys[4];
        ptx::load_blocks(keys, stage.square(warp_index(), dims));
        ptx::mma<T>(by_key[tile], keys[0], keys[1], keys[2], keys[3], query_[dims][0],
                    query_[dims][1]);
      }
      stages_.release();
    }
#pragma unroll
    for (int tile = 0; tile < kSpanTiles; ++tile) {
      float top = -INFINITY;
#pragma unroll
      for (int i = 0; i < kStepElements; ++i) {
        const float score = half_of(i) == 0 ? transposed(by_key[tile], i) : -INFINITY;
        const int key = tile * kTile + warp_index() * kStep + column_of(i);
        scores[tile][i] = key < tokens ? score : -INFINITY;
        top = fmaxf(top, scores[tile][i]);
      }
      top = warp_max(top, kRowLanes);
      if (lane_index() % kRowLanes == 0) exchange_.tops[row_in(0)][tile][warp_index()] = top;
    }
  }

  // An element of the step as order.cuh lays it out, with a head in each row.
  static QK_DEVICE float transposed(const float (&by_key)[4], int element) {
    const int head = row_in(0), lane = column_of(element) % 8 * kRowLanes + head / 2;
    const float* pair = by_key + offset_of(element) / 8 * 2;
    const float even = __shfl_sync(kAllLanes, pair[0], lane),
                odd = __shfl_sync(kAllLanes, pair[1], lane);
    return head % 2 ? odd : even;
  }

  // A row's t-th lane gets its best score up to the end of tile t.
  QK_DEVICE float read_tops() const {
    static_assert(kSpanTiles == kRowLanes);
    float top = -FLT_MAX;
#pragma unroll
    for (float own : exchange_.tops[row_in(0)][lane_index() % kRowLanes]) top = fmaxf(top, own);
    return warp_prefix_max(top, kRowLanes);
  }

  static QK_DEVICE float top_through(float tops, int tile) {
    return __shfl_sync(kAllLanes, tops, tile, kRowLanes);
  }

  QK_DEVICE void weigh(float (&scores)[kSpanTiles][kStepElements], float tops) const {
#pragma unroll
    for (int tile = 0; tile < kSpanTiles; ++tile) {
      const float top = top_through(tops, tile);
#pragma unroll
      for (float& score : scores[tile]) score = params_.scale.weight(score, top);
      uint32_t operand[4];
      round_weights<T>(operand, scores[tile]);
      exchange_.weights[tile][warp_index()][lane_index()] = {operand[0], operand[2]};
      exchange_.step_sums[tile][warp_index()][lane_index()] =
          has_pages_ ? step_sum(scores[tile], 0) : NAN;
    }
  }

  QK_DEVICE Sums add_values(int tiles, float tops, int new_token) {
    Sums sums;
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      const float shrink = sums.softmax.raise(top_through(tops, tile), params_.scale);
      uint2 weights[kTileSteps];
#pragma unroll
      for (int step = 0; step < kTileSteps; ++step) {
        // Shared memory's bandwidth bounds a single span, so lanes without a head read nothing.
        weights[step] = has_head_ ? exchange_.weights[tile][step][lane_index()] : uint2{};
        sums.softmax.add(has_head_ ? exchange_.step_sums[tile][step][lane_index()] : 0);
      }
#pragma unroll
      for (float& sum : sums.columns) sum = __fmul_rn(sum, shrink);
      const auto stage = stages_.await_full();
      if (kAppends && new_token / kTile == tile) {
        constexpr int kVectors = kStep / kVectorLength<T>;
        exchange_.token.fill_in(NewToken<T>::kValue, stage, new_token % kTile,
                                warp_index() * kVectors, kVectors, args_.shape.head_dim);
      }
#pragma unroll
      for (int step = 0; step < kTileSteps; ++step) {
        stage.add_values(sums.columns, {weights[step].x, 0, weights[step].y, 0}, step,
                         warp_index());
      }
      stages_.release();
    }
    sums.softmax = sums.softmax.of_whole_row();
    return sums;
  }

  QK_DEVICE void fold(Sums& total, const Sums& span) const {
    const Fold fold(total.softmax, span.softmax, params_.scale);
#pragma unroll
    for (int i = 0; i < kStepElements; ++i)
      total.columns[i] = fold(total.columns[i], span.columns[i]);
  }

  static QK_DEVICE int column_in_head(int element) {
    return warp_index() * kStep + column_of(element);
  }

  // A row with no context has a sum of 0, and so gets NaN.
  QK_DEVICE void store_result(const Sums& sums) const {
    if (!has_head_ || column_in_head(0) >= args_.shape.head_dim) return;
    const float inverse = sums.softmax.inverse();
#pragma unroll
    for (int i = 0; i < kStepElements; i += 4) {
      *reinterpret_cast<uint32_t*>(args_.out.at<T>(piece_.row, head_) + column_in_head(i)) =
          pack_pair<T>(sums.columns[i] * inverse, sums.columns[i + 1] * inverse);
    }
  }

  QK_DEVICE void store_partial(const Sums& sums, int span) const {
    if (!has_head_) return;
    Partial& partial = params_.partial(piece_.row, piece_.split.first + span, head_);
    if (warp_index() == 0) partial.softmax[lane_index() % kRowLanes] = sums.softmax;
#pragma unroll
    for (int i = 0; i < kStepElements; i += 4) {
      *reinterpret_cast<float2*>(partial.sums + column_in_head(i)) = {sums.columns[i],
                                                                      sums.columns[i + 1]};
    }
  }

  const Params& params_;
  const AttentionArgs& args_;
  const Piece& piece_;
  Stages<T>& stages_;
  Exchange<T>& exchange_;
  const int head_;  // this lane's
  const bool has_head_, has_pages_;
  uint32_t query_[kMaxHeadDim / kStep][2];
};

}  // namespace qk::attention::decoding
