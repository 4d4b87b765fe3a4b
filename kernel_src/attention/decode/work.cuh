// Cuts rows into pieces of work, by the lengths on the device and not by the capacity.
#pragma once

#include "attention/barrier.cuh"
#include "attention/tiles.cuh"
#include "common/ptx/grid.cuh"

namespace qk::attention::decoding {

constexpr int kAttendingWarps = kTileSteps, kLoadingWarps = 4;
constexpr int kWarps = kAttendingWarps + kLoadingWarps, kThreads = kWarps * kWarpSize;
constexpr int kBlockHeads = 8;                          // mma's columns, or half of its rows
constexpr int kBandRows = kAttendingWarps * kWarpSize;  // that are cut together

// Three stages keep up with memory. A block that loads before its query exists fills more.
constexpr int kStreamingStages = 3, kEarlyStages = 6;

// What one span gives one query head. L2 must fetch a sector that is written only in part, so each
// of a row's lanes stores the softmax.
struct alignas(kRowLanes * sizeof(Softmax)) Partial {
  float sums[kMaxHeadDim];
  Softmax softmax[kRowLanes];
};

// Where a row's partials start among its band's. A row that one block takes whole has none.
struct Split {
  int first, spans;
};

struct Params {
  AttentionArgs args;
  Scale scale;
  Divisor head_blocks, blocks_per_group;
  int stages;
  bool defers_next;      // the next kernel may start only once the queries are loaded
  int least_piece;       // spans
  float piece_per_span;  // what each span of a band adds to the length of its pieces
  int room;              // spans of a band that have a place in `partials`
  Partial* partials;
  Split* splits;  // null if no row can be split

  QK_DEVICE Partial& partial(int row, int index, int head) const {
    return partials[(int64_t(row / kBandRows) * args.shape.q_heads + head) * room + index];
  }
};

// A run of one row's spans. A row's pieces differ by at most one span.
struct Piece {
  Sequence sequence;
  int row, context;  // no context if the row is not valid
  int first_span, end_span;
  Split split;

  QK_DEVICE bool is_last() const { return end_span * kSpan >= context; }
  QK_DEVICE int tokens_in(int span) const { return min(context - span * kSpan, kSpan); }
  QK_DEVICE int tiles_in(int span) const { return ceil_div(tokens_in(span), kTile); }
};

// A barrier for the whole block. compute-sanitizer's racecheck loses track of __syncthreads once
// some warps have met at a barrier of their own, so from then on a slower kind stands in.
class BlockSync {
 public:
  QK_DEVICE explicit BlockSync(Barrier& barrier) : barrier_(barrier) {
    if (threadIdx.x == 0) barrier.init(kThreads);
  }

  QK_DEVICE void operator()() {
    if (round_ < 0) return __syncthreads();
    barrier_.arrive();
    barrier_.wait(round_++);
  }

  QK_DEVICE void warps_have_parted() { round_ = max(round_, 0); }

 private:
  Barrier& barrier_;
  int round_ = -1;
};

// The pieces of this block's band. Each attending thread looks after one row.
class Band {
 public:
  struct Storage {
    int warp_totals[kWarps];
    Piece piece;
    bool has_changed[kAttendingWarps];  // in the rows of each warp
  };

  QK_DEVICE Band(const Params& params, Storage& storage, BlockSync& sync)
      : params_(params), storage_(storage), sync_(sync) {}

  // For all threads. Returns how many pieces there are, and stores the one of this index.
  QK_DEVICE int cut(int index) {
    sequence_ = read_sequence();
    const int context = sequence_.is_valid() ? sequence_.context_of(row()) : 0;
    const int spans = ceil_div(context, kSpan);
    int count = has_row();
    split_ = {};
    if (params_.splits) {
      const float share = ceilf(scan(spans).all * params_.piece_per_span);
      const int longest = max(params_.least_piece, int(share));
      const int first = scan(spans > longest ? spans : 0).before;
      if (spans > longest && first + spans <= params_.room) {
        split_ = {first, spans}, count = ceil_div(spans, longest);
      }
    }
    const Scan pieces = scan(count);
    if (const int own = index - pieces.before; unsigned(own) < unsigned(count)) {
      const int each = spans / count, longer = spans - each * count;
      const int first = own * each + min(own, longer);
      storage_.piece = {sequence_, row(), context, first, first + each + (own < longer), split_};
    }
    sync_();
    return pieces.all;
  }

  // For the attending warps: compares the lengths with those that were cut.
  QK_DEVICE void check() const {
    const Sequence now = read_sequence(), &old = sequence_;
    const bool is_same = now.index == old.index && now.first_row == old.first_row &&
                         now.rows == old.rows && now.start == old.start && now.length == old.length;
    const bool are_same = __all_sync(kAllLanes, is_same);
    if (lane_index() == 0) storage_.has_changed[warp_index()] = !are_same;
    ptx::sync_warps(kAttendingWarps);
  }

  QK_DEVICE bool was_stale() const {
    return __any_sync(kAllLanes, storage_.has_changed[lane_index() % kAttendingWarps]);
  }

  QK_DEVICE void publish_splits() const {
    if (!params_.splits || !has_row()) return;
    ptx::wait_for_previous_kernel();
    params_.splits[row()] = split_;
  }

 private:
  struct Scan {
    int before, all;
  };

  static QK_DEVICE int row() { return blockIdx.y * kBandRows + threadIdx.x; }

  QK_DEVICE bool has_row() const {
    return threadIdx.x < kBandRows && row() < params_.args.batch.rows;
  }

  QK_DEVICE Sequence read_sequence() const {
    return has_row() ? params_.args.batch.owner_of(row()) : Sequence{};
  }

  QK_DEVICE Scan scan(int value) const {
    const int through = warp_prefix_sum(value);
    sync_();
    if (lane_index() == kWarpSize - 1) storage_.warp_totals[warp_index()] = through;
    sync_();
    const int total = lane_index() < kWarps ? storage_.warp_totals[lane_index()] : 0;
    const int earlier = __reduce_add_sync(kAllLanes, lane_index() < warp_index() ? total : 0);
    return {earlier + through - value, __reduce_add_sync(kAllLanes, total)};
  }

  const Params& params_;
  Storage& storage_;
  BlockSync& sync_;
  Sequence sequence_;
  Split split_;
};

// A thread's way round the stages in shared memory. Each span's tiles of keys come through them
// first, and then its tiles of values.
template <class T>
class Stages {
 public:
  using Stage = Tile<T, kMaxHeadDim>;

  struct Barriers {
    Barrier full, empty;
  };

  QK_DEVICE Stages(char* tiles, Barriers* barriers, int count)
      : tiles_(ptx::shared_address(tiles)), barriers_(barriers), count_(count) {}

  QK_DEVICE int count() const { return count_; }

  QK_DEVICE Stage await_empty() const {
    barriers_[index_].empty.wait(round_ - 1);
    return current();
  }

  QK_DEVICE void fill_after_copies() {
    ptx::barrier_arrive_after_copies(barriers_[index_].full.address());
    advance();
  }

  QK_DEVICE Stage await_full() const {
    barriers_[index_].full.wait(round_);
    return current();
  }

  QK_DEVICE void release() {
    barriers_[index_].empty.arrive();
    advance();
  }

 private:
  QK_DEVICE Stage current() const { return {tiles_ + index_ * Stage::kBytes}; }

  QK_DEVICE void advance() {
    if (++index_ == count_) index_ = 0, ++round_;
  }

  const uint32_t tiles_;
  Barriers* const barriers_;
  const int count_;
  int index_ = 0, round_ = 0;
};

}  // namespace qk::attention::decoding
