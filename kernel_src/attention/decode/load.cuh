// The warps that copy a piece's keys and values into shared memory.
#pragma once

#include "attention/decode/work.cuh"
#include "common/ptx/grid.cuh"

namespace qk::attention::decoding {

// Half a warp copies an octet, with a lane for each column of vectors. The pages of a span are
// looked up together, each by a lane of the half that will copy it.
template <class T, bool kAppends>
class Loader {
  using Stage = Tile<T, kMaxHeadDim>;
  static constexpr int kHalves = kLoadingWarps * kWarpSize / Stage::kVectors;
  static constexpr int kTurns = kTile / kOctet / kHalves;  // of a half, in each tile

 public:
  QK_DEVICE Loader(const AttentionArgs& args, const Piece& piece, int kv_head)
      : args_(args), piece_(piece), kv_head_(kv_head) {}

  // The first tile of keys. Its pages may be stale before the wait, but they are checked, and only
  // a hint.
  QK_DEVICE void prefetch() const { prefetch(look_up(piece_.first_span), 1, 0, 1); }

  // If it `is_early`, it brings to L2 what has no stage yet.
  QK_DEVICE void run(Stages<T>& stages, bool is_early) const {
    const int end_span = piece_.end_span;
#pragma unroll 1
    for (int span = piece_.first_span; span < end_span; ++span, is_early = false) {
      const Found found = look_up(span);
      const int tiles = piece_.tiles_in(span);
#pragma unroll 1
      for (int i = 0; i < 2 * tiles; ++i) {
        const bool is_keys = i < tiles;
        const int tile = is_keys ? i : i - tiles;
        const int64_t stride =
            is_keys ? args_.cache.keys.slot_stride : args_.cache.values.slot_stride;
        const Stage stage = stages.await_empty();
        for_each_octet(is_keys ? found.keys : found.values, found.tokens, tile,
                       [&](int index, const T* heads, int tokens) {
                         stage.copy(index, vector(), heads, stride, tokens, args_.shape.head_dim);
                       });
        stages.fill_after_copies();
        if (is_early && i + 1 == stages.count()) prefetch(found, tiles, i + 1, 2 * tiles);
      }
    }
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }

 private:
  // An octet. It has no tokens if its page is outside the cache.
  struct Found {
    const T *keys, *values;
    int tokens;
  };

  static QK_DEVICE int vector() { return threadIdx.x % Stage::kVectors; }
  static QK_DEVICE int half() { return threadIdx.x / Stage::kVectors % kHalves; }

  QK_DEVICE Found look_up(int span) const {
    const Cache& cache = args_.cache;
    const int token = span * kSpan + (vector() % (kSpanTiles * kTurns) * kHalves + half()) * kOctet;
    const Octet octet = find_octet(args_.batch, piece_.sequence, token, piece_.context - kAppends);
    return {cache.keys.at<T>(octet.page, kv_head_, octet.slot),
            cache.values.at<T>(octet.page, kv_head_, octet.slot),
            cache.has_page(octet.page) ? octet.tokens : 0};
  }

  // Tiles `first` to `end` of a span, counted through the keys' and then the values'.
  QK_DEVICE void prefetch(const Found& found, int tiles, int first, int end) const {
    const int token = vector() / 2, dim = vector() % 2 * args_.shape.head_dim / 2;
#pragma unroll 1
    for (int i = first; i < end; ++i) {
      const bool is_keys = i < tiles;
      const int64_t stride = (is_keys ? args_.cache.keys : args_.cache.values).slot_stride;
      for_each_octet(is_keys ? found.keys : found.values, found.tokens, is_keys ? i : i - tiles,
                     [&](int, const T* heads, int tokens) {
                       if (token < tokens) ptx::prefetch_to_l2(heads + token * stride + dim);
                     });
    }
  }

  // Calls f(index in the tile, heads, tokens) with what this half's lanes have found.
  template <class F>
  static QK_DEVICE void for_each_octet(const T* heads, int tokens, int tile, F f) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const auto from_finder = [&](auto own) {
        return __shfl_sync(kAllLanes, own, tile * kTurns + turn, Stage::kVectors);
      };
      const uintptr_t address = from_finder(reinterpret_cast<uintptr_t>(heads));
      f(turn * kHalves + half(), reinterpret_cast<const T*>(address), from_finder(tokens));
    }
  }

  const AttentionArgs& args_;
  const Piece piece_;
  const int kv_head_;
};

}  // namespace qk::attention::decoding
