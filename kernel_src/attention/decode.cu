// Attention for rows that are few, or each of another sequence.
//
// A block takes one span of one row, for the query heads that share a key-value head. The cache is
// read once, and that read bounds the speed. The warps divide the keys among them for the scores,
// and the columns for the values. A second kernel folds the spans of rows that were split.
//
// Each block finds its work from the lengths, so that the time does not follow the capacity.
#include <algorithm>

#include "attention/kernels.cuh"
#include "attention/tiles.cuh"
#include "common/launch.cuh"
#include "common/ptx/grid.cuh"

namespace qk::attention {
namespace {

constexpr int kWarps = kTileSteps, kThreads = kWarps * kWarpSize;
static_assert(kWarps == kMaxHeadDim / kStep, "a warp has a step of keys, and one of columns");
constexpr int kBlockHeads = 8;       // the upper half of mma's rows
constexpr int kBandRows = kThreads;  // rows whose spans are numbered together, a thread for each
constexpr int kSpanSteps = kSpan / kStep, kTileOctets = kTile / kOctet;
constexpr int kBlocksPerMultiprocessor = 2;

// What one span gives one query head.
struct alignas(kVectorBytes) Partial {
  float sums[kMaxHeadDim];
  Softmax softmax;
};

// Where a row's partials are among its band's. With one piece of work, it has none.
struct Split {
  int first, spans;
};

struct Params {
  AttentionArgs args;
  Scale scale;
  Divisor head_blocks, blocks_per_group;
  int most_whole_spans;  // a row with no more is not split
  int room;              // spans of a band that have a place in `partials`
  int first_wave;        // blocks
  int prefetch_tiles;
  Partial* partials;
  Split* splits;

  QK_DEVICE Partial& partial(int row, int index, int head) const {
    return partials[(int64_t(row / kBandRows) * room + index) * args.shape.q_heads + head];
  }
};

// A whole row, or one span of it.
struct Work {
  Sequence sequence;
  int row, context;  // no context if the row is not valid
  int first_span, end_span;
  bool is_whole;
};

struct Storage {
  uint2 weights[kSpanSteps][kWarpSize];
  float step_sums[kSpanSteps][kWarpSize];
  alignas(kVectorBytes) float tops[kSpanTiles][kBlockHeads][kWarps];
  Octet octets[kSpan / kOctet];
  int warp_totals[kWarps];
  Work work;
};

// Numbers the pieces of work in this block's band of rows.
class Band {
 public:
  QK_DEVICE Band(const Params& params, Storage& storage) : params_(params), storage_(storage) {
    if (row() < params.args.batch.rows) {
      const int spans = whole_row().end_span;
      count_ = spans > params.most_whole_spans ? spans : 1;
    }
    number();
    if (size > params.room) {
      if (first_ + count_ > params.room) count_ = min(count_, 1);
      number();
    }
  }

  QK_DEVICE const Work& operator[](int index) const {
    if (unsigned(index - first_) < unsigned(count_)) {
      Work work = whole_row();
      if (count_ > 1) work.first_span = index - first_, work.end_span = work.first_span + 1;
      work.is_whole = count_ == 1;
      storage_.work = work;
    }
    __syncthreads();
    return storage_.work;
  }

  QK_DEVICE void publish() const {
    if (count_ > 0) params_.splits[row()] = {first_, count_};
  }

  int size;

 private:
  static QK_DEVICE int row() { return blockIdx.y * kBandRows + threadIdx.x; }

  QK_DEVICE Work whole_row() const {
    const Sequence sequence = params_.args.batch.owner_of(row());
    const int context = sequence.is_valid() ? sequence.context_of(row()) : 0;
    return {sequence, row(), context, 0, ceil_div(context, kSpan)};
  }

  QK_DEVICE void number() {
    const int through = warp_prefix_sum(count_);
    __syncthreads();
    if (lane_index() == kWarpSize - 1) storage_.warp_totals[warp_index()] = through;
    __syncthreads();
    const int total = lane_index() < kWarps ? storage_.warp_totals[lane_index()] : 0;
    size = __reduce_add_sync(kAllLanes, total);
    first_ =
        __reduce_add_sync(kAllLanes, lane_index() < warp_index() ? total : 0) + through - count_;
  }

  const Params& params_;
  Storage& storage_;
  int first_, count_ = 0;  // the pieces of this thread's row
};

template <class T, int kStages>
class Block {
 public:
  using Stage = Tile<T, kMaxHeadDim>;
  static constexpr int kSharedBytes = kStages * Stage::kBytes + sizeof(Storage);

  QK_DEVICE Block(const Params& params, char* shared)
      : params_(params),
        args_(params.args),
        stages_(ptx::shared_address(shared)),
        storage_(*reinterpret_cast<Storage*>(shared + kStages * Stage::kBytes)) {
    first_index_ = int(blockIdx.x) / params.head_blocks;
    const int head_block = blockIdx.x - first_index_ * params.head_blocks.value;
    kv_head_ = head_block / params.blocks_per_group;
    const int in_group =
        (head_block - kv_head_ * params.blocks_per_group.value) * kBlockHeads + row_in(0);
    head_ = kv_head_ * args_.shape.group() + in_group;
    has_head_ = in_group < args_.shape.group();
  }

  // The lengths and pages may be stale before the wait, but they are checked, and only a hint.
  QK_DEVICE void prefetch() const {
    const int kMostTiles = params_.prefetch_tiles;
    if (kMostTiles == 0) return;  // of the whole grid: a third of L2
    const Band band(params_, storage_);
    if (first_index_ >= band.size) return;
    const Work work = band[first_index_];
    const int blocks = min(band.size * params_.head_blocks.value, params_.first_wave);
    const int dim = threadIdx.x % 2 * args_.shape.head_dim / 2;
#pragma unroll
    for (int tile = 0; tile < kSpanTiles; ++tile) {
      const int token = work.first_span * kSpan + tile * kTile + threadIdx.x / 2;
      const Octet place = find_octet(args_.batch, work.sequence, token, work.context);
      if (place.tokens == 0 || !args_.cache.has_page(place.page)) continue;
      if (tile * blocks < kMostTiles) {
        ptx::prefetch_to_l2(args_.cache.keys.at<T>(place.page, kv_head_, place.slot) + dim);
      }
      if ((kSpanTiles + tile) * blocks < kMostTiles) {
        ptx::prefetch_to_l2(args_.cache.values.at<T>(place.page, kv_head_, place.slot) + dim);
      }
    }
  }

  QK_DEVICE void run() {
    const Band band(params_, storage_);
    if (blockIdx.x == 0 && params_.splits) band.publish();
    const int stride = int(gridDim.x) / params_.head_blocks;
    for (int index = first_index_; index < band.size; index += stride) {
      attend(band[index], index);
      __syncthreads();
    }
  }

 private:
  QK_DEVICE void attend(const Work& work, int index) {
    Softmax total;
    float totals[kStepElements] = {};
    for (int span = work.first_span; span < work.end_span; ++span) {
      const bool is_readable = find_tokens(work, span);
      float scores[kSpanTiles][kStepElements] = {}, sums[kStepElements] = {};
      score_keys(scores, work.row);
      weigh(scores);
      Softmax softmax = add_values(sums).of_whole_row();
      if (!is_readable) softmax.sum = NAN;
      const Fold fold(total, softmax, params_.scale);
#pragma unroll
      for (int i = 0; i < kStepElements; ++i) totals[i] = fold(totals[i], sums[i]);
    }
    if (has_head_ && warp_index() * kStep < args_.shape.head_dim) store(work, index, total, totals);
  }

  QK_DEVICE void load_query(uint32_t (&operands)[kMaxHeadDim / kStep][4], int row) const {
    const T* query = args_.q.at<T>(row, head_);
#pragma unroll
    for (int dims = 0; dims < kMaxHeadDim / kStep; ++dims) {
      const bool exists = has_head_ && dims * kStep < args_.shape.head_dim;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const T* pair = query + dims * kStep + column_of(2 * i);
        const bool is_used = exists && half_of(2 * i) == 0;
        operands[dims][i] =
            is_used ? *reinterpret_cast<const uint32_t*>(pair) ^ params_.scale.signs : 0;
      }
    }
  }

  // Starts the span's first copies. Returns whether the cache has its pages, and after the last
  // span those of the sequence's later rows.
  QK_DEVICE bool find_tokens(const Work& work, int span) {
    tokens_ = min(work.context - span * kSpan, kSpan);
    tiles_ = ceil_div(tokens_, kTile);
    bool is_readable = true;
    if (threadIdx.x < kSpan / kOctet) {
      Octet octet =
          find_octet(args_.batch, work.sequence, span * kSpan + threadIdx.x * kOctet, work.context);
      is_readable = octet.tokens == 0 || args_.cache.has_page(octet.page);
      storage_.octets[threadIdx.x] = is_readable ? octet : Octet{};
    }
    if (work.context < work.sequence.length && (span + 1) * kSpan >= work.context) {
      is_readable &= args_.batch.has_pages(args_.cache, work.sequence, threadIdx.x, kThreads);
    }
    is_readable = __syncthreads_and(is_readable);
#pragma unroll
    for (int i = 0; i < kStages - 1; ++i) start_copy(i);
    return is_readable;
  }

  // A span's tiles of keys come through the stages first, and then its tiles of values.
  QK_DEVICE Stage stage_of(int copy) const {
    return {stages_ + unsigned(copy) % kStages * Stage::kBytes};
  }

  QK_DEVICE void start_copy(int copy) const {
    static_assert(kThreads == kTileOctets * Stage::kVectors);
    if (copy < 2 * tiles_) {
      const bool is_keys = copy < tiles_;
      const int tile = is_keys ? copy : copy - tiles_, octet = threadIdx.x / Stage::kVectors;
      stage_of(copy).copy(octet, threadIdx.x % Stage::kVectors,
                          is_keys ? args_.cache.keys : args_.cache.values, kv_head_,
                          args_.shape.head_dim, storage_.octets[tile * kTileOctets + octet]);
    }
    ptx::commit_copies();
  }

  QK_DEVICE Stage await_copy(int copy) const {
    ptx::wait_for_copies<kStages - 2>();
    __syncthreads();
    start_copy(copy + kStages - 1);
    return stage_of(copy);
  }

  QK_DEVICE void score_keys(float (&scores)[kSpanTiles][kStepElements], int row) const {
    uint32_t query[kMaxHeadDim / kStep][4];
    load_query(query, row);
#pragma unroll
    for (int tile = 0; tile < kSpanTiles && tile < tiles_; ++tile) {
      await_copy(tile).score(scores[tile], query, warp_index());
      float top = -INFINITY;
#pragma unroll
      for (int i = 0; i < kStepElements; ++i) {
        const int key = tile * kTile + warp_index() * kStep + column_of(i);
        if (key >= tokens_ || half_of(i) > 0) scores[tile][i] = -INFINITY;
        top = fmaxf(top, scores[tile][i]);
      }
      top = warp_max(top, kRowLanes);
      if (lane_index() % kRowLanes == 0) storage_.tops[tile][row_in(0)][warp_index()] = top;
    }
    __syncthreads();
  }

  QK_DEVICE float top_of(int tile) const {
    float top = -FLT_MAX;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp)
      top = fmaxf(top, storage_.tops[tile][row_in(0)][warp]);
    return top;
  }

  // Hands this warp's weights to all.
  QK_DEVICE void weigh(float (&scores)[kSpanTiles][kStepElements]) const {
    float top = -FLT_MAX;
#pragma unroll
    for (int tile = 0; tile < kSpanTiles && tile < tiles_; ++tile) {
      top = fmaxf(top, top_of(tile));
#pragma unroll
      for (float& score : scores[tile]) score = params_.scale.weight(score, top);
      uint32_t operand[4];
      round_weights<T>(operand, scores[tile]);
      const int step = tile * kTileSteps + warp_index();
      storage_.weights[step][lane_index()] = {operand[0], operand[2]};
      storage_.step_sums[step][lane_index()] = step_sum(scores[tile], 0);
    }
  }

  QK_DEVICE Softmax add_values(float (&sums)[kStepElements]) const {
    Softmax softmax;
#pragma unroll 1
    for (int tile = 0; tile < tiles_; ++tile) {
      const float shrink = softmax.raise(top_of(tile), params_.scale);
#pragma unroll
      for (float& sum : sums) sum = __fmul_rn(sum, shrink);
      const Stage values = await_copy(tiles_ + tile);
#pragma unroll
      for (int step = 0; step < kTileSteps; ++step) {
        const uint2 weights = storage_.weights[tile * kTileSteps + step][lane_index()];
        values.add_values(sums, {weights.x, 0, weights.y, 0}, step, warp_index());
        softmax.add(storage_.step_sums[tile * kTileSteps + step][lane_index()]);
      }
    }
    return softmax;
  }

  // A row with no context has a sum of 0, and so gets NaN.
  QK_DEVICE void store(const Work& work, int index, const Softmax& softmax,
                       const float (&sums)[kStepElements]) const {
    Partial& partial = params_.partial(work.row, index, head_);
    if (!work.is_whole && warp_index() == 0 && column_of(0) == 0) partial.softmax = softmax;
    const float inverse = softmax.inverse();
#pragma unroll
    for (int i = 0; i < kStepElements; i += 4) {
      const int column = warp_index() * kStep + column_of(i);
      if (work.is_whole) {
        *reinterpret_cast<uint32_t*>(args_.out.at<T>(work.row, head_) + column) =
            pack_pair<T>(sums[i] * inverse, sums[i + 1] * inverse);
      } else {
        *reinterpret_cast<float2*>(partial.sums + column) = {sums[i], sums[i + 1]};
      }
    }
  }

  const Params& params_;
  const AttentionArgs& args_;
  const uint32_t stages_;
  Storage& storage_;
  int first_index_, kv_head_;
  int head_;  // this lane's
  bool has_head_;
  int tokens_, tiles_;  // of the span
};

template <class T, int kStages>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    decode_attention(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) char shared[];
  ptx::allow_next_kernel();
  Block<T, kStages> block(params, shared);
  if (blockIdx.y == 0 && blockIdx.x < params.first_wave) block.prefetch();
  ptx::wait_for_previous_kernel();
  block.run();
}

constexpr int kFoldWarps = 4;

// A warp for each query head of a row, and a lane for every four columns.
template <class T>
__global__ void __launch_bounds__(kFoldWarps* kWarpSize)
    fold_spans(const __grid_constant__ Params params) {
  constexpr int kInFlight = 16, kColumns = kMaxHeadDim / kWarpSize;
  const AttentionArgs& args = params.args;
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  const int row = blockIdx.x, head = blockIdx.y * kFoldWarps + warp_index();
  const int column = lane_index() * kColumns;
  const Split split = params.splits[row];
  if (split.spans == 1 || head >= args.shape.q_heads || column >= args.shape.head_dim) return;

  Softmax total;
  float totals[kColumns] = {};
  for (int first = 0; first < split.spans; first += kInFlight) {
    Vector<float> sums[kInFlight] = {};
    Softmax spans[kInFlight];
#pragma unroll
    for (int s = 0; s < kInFlight; ++s) {
      const Partial& partial = params.partial(row, split.first + first + s, head);
      if (first + s >= split.spans) continue;
      sums[s] = Vector<float>::load(partial.sums + column), spans[s] = partial.softmax;
    }
#pragma unroll
    for (int s = 0; s < kInFlight; ++s) {
      const Fold fold(total, spans[s], params.scale);
#pragma unroll
      for (int i = 0; i < kColumns; ++i) totals[i] = fold(totals[i], sums[s][i]);
    }
  }
  const float inverse = total.inverse();
  *reinterpret_cast<uint2*>(args.out.at<T>(row, head) + column) = {
      pack_pair<T>(totals[0] * inverse, totals[1] * inverse),
      pack_pair<T>(totals[2] * inverse, totals[3] * inverse)};
}

struct Plan {
  Params params;
  dim3 grid;
  int64_t partial_bytes = 0, split_bytes = 0;  // none if no row can be split

  Plan(const AttentionArgs& args, const Gpu& gpu) : params{args, Scale(args.scale)} {
    // Enough spans to fill any GPU many times over. Rows beyond them are attended to whole.
    constexpr int kSpareSpans = 2048;
    // A longer piece of work would keep the last blocks running on their own.
    const int kLongestWhole = tune("QK_WHOLE", 4);
    params.prefetch_tiles = tune("QK_PREFETCH", 512);
    const int rows = std::min(args.batch.rows, kBandRows);
    const int bands = ceil_div(args.batch.rows, kBandRows);
    params.blocks_per_group = Divisor(ceil_div(args.shape.group(), kBlockHeads));
    const int head_blocks = args.shape.kv_heads * params.blocks_per_group.value;
    params.head_blocks = Divisor(head_blocks);
    params.first_wave = gpu.multiprocessors * kBlocksPerMultiprocessor;
    const int64_t waves = int64_t(args.batch.rows) * head_blocks / params.first_wave;
    params.most_whole_spans = int(std::clamp<int64_t>(waves / 2, 1, kLongestWhole));

    const int spans = ceil_div(args.batch.capacity, kSpan);
    const bool splits = spans > params.most_whole_spans;
    const int most_work = splits ? rows * spans : rows;
    params.room = std::min(most_work, 2 * rows + kSpareSpans / bands);
    const int work =
        std::min(most_work, rows + tune("QK_SPARE", 2) * params.first_wave / head_blocks);
    grid = dim3(work * head_blocks, bands);
    if (splits) {
      partial_bytes = int64_t(bands) * params.room * args.shape.q_heads * sizeof(Partial);
      split_bytes = args.batch.rows * sizeof(Split);
    }
  }
};

}  // namespace

int64_t decode_scratch_bytes(const AttentionArgs& args, const Gpu& gpu) {
  const Plan plan(args, gpu);
  return plan.partial_bytes + plan.split_bytes;
}

void decode(const AttentionArgs& args, void* scratch, const Stream& stream) {
  Plan plan(args, stream.gpu);
  Params& params = plan.params;
  if (plan.split_bytes > 0) {
    params.partials = static_cast<Partial*>(scratch);
    params.splits = reinterpret_cast<Split*>(static_cast<char*>(scratch) + plan.partial_bytes);
  }
  dispatch_half(args.shape.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int kDeep = Block<T, 3>::kSharedBytes, kShallow = Block<T, 2>::kSharedBytes;
    kDeep <= stream.gpu.shared_bytes_per_block
        ? launch<decode_attention<T, 3>>({plan.grid, kThreads, kDeep}, stream, params)
        : launch<decode_attention<T, 2>>({plan.grid, kThreads, kShallow}, stream, params);
    if (!params.splits) return;
    const dim3 grid(args.batch.rows, ceil_div(args.shape.q_heads, kFoldWarps));
    launch<fold_spans<T>>({grid, kFoldWarps * kWarpSize}, stream, params);
  });
}

}  // namespace qk::attention
