// The launches around the two grouped products. None tells the host anything: the products have a
// block or a turn for as many groups as any ids could need, and the spare groups are empty.
//
// A few pairs rarely share an expert, so they skip the sorting and each is a group.
#include "common/launch.cuh"
#include "common/ptx/grid.cuh"
#include "common/vector.cuh"
#include "common/warp.cuh"
#include "experts/experts.h"

namespace qk::experts {
namespace {

constexpr int kThreads = 256;
constexpr int kSortThreads = kWarpSize * kWarpSize;

// The sum over the threads before this one, in a block of kSortThreads.
QK_DEVICE uint64_t sum_before(uint64_t value) {
  __shared__ uint64_t of_warps[kWarpSize];
  const uint64_t in_warp = warp_prefix_sum(value);
  if (lane_index() == kWarpSize - 1) of_warps[warp_index()] = in_warp;
  __syncthreads();
  return warp_sum(lane_index() < warp_index() ? of_warps[lane_index()] : 0) + in_warp - value;
}

// A counting sort by one block. Within an expert, pairs take their places as they come.
__global__ void __launch_bounds__(kSortThreads) sort(const __grid_constant__ Args args) {
  __shared__ int cursors[kMostExperts];
  __shared__ int used_groups;
  const Groups& groups = args.gate_up.groups;
  const auto for_each_pair = [&](auto f) {
#pragma unroll 4
    for (int pair = threadIdx.x; pair < args.gate_up.m; pair += kSortThreads) {
      const int token = pair / groups.top_k;
      f(pair, args.ids.at(token, pair - token * args.top_k));
    }
  };
  ptx::allow_next_kernel();
  for (int e = threadIdx.x; e < groups.experts; e += kSortThreads) cursors[e] = 0;
  __syncthreads();
  ptx::wait_for_previous_kernel();
  for_each_pair([&](int, int64_t expert) {
    if (groups.has(expert)) atomicAdd(cursors + expert, 1);
  });
  __syncthreads();

  // A thread has a run of experts. One scan counts both their groups and their rows.
  const int share = ceil_div(groups.experts, kSortThreads);
  const int first = threadIdx.x * share, end = min(first + share, groups.experts);
  uint64_t own = 0;
  for (int e = first; e < end; ++e) {
    own += uint64_t(ceil_div(cursors[e], groups.most_tokens)) << 32 | cursors[e];
  }
  const uint64_t before = sum_before(own);
  int group = int(before >> 32), row = int(uint32_t(before));
  for (int e = first; e < end; ++e) {
    const int end_row = row + cursors[e];
    for (cursors[e] = row; row < end_row; row = min(row + groups.most_tokens, end_row)) {
      args.groups[group++] = {e, min(groups.most_tokens, end_row - row), row, row};
    }
  }
  if (threadIdx.x == kSortThreads - 1) used_groups = group;
  __syncthreads();

  for (int g = used_groups + threadIdx.x; g < groups.count; g += kSortThreads) args.groups[g] = {};
  for_each_pair([&](int pair, int64_t expert) {
    args.places[pair] = groups.has(expert) ? atomicAdd(cursors + expert, 1) : -1;
  });
}

// In the next two, a thread has one vector of one token.
QK_DEVICE int own_column() { return (blockIdx.y * kThreads + threadIdx.x) * kVectorLength<F16>; }

LaunchShape by_vectors(int tokens, int width) {
  return {dim3(tokens, ceil_div(width, kThreads * kVectorLength<F16>)), kThreads};
}

// Copies each token to its pairs' places.
__global__ void __launch_bounds__(kThreads) spread(const __grid_constant__ Args args) {
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  const int token = blockIdx.x, column = own_column();
  if (column >= args.gate_up.k) return;
  const auto values = Vector<F16>::load(args.x.at<F16>(token, column));
#pragma unroll 4
  for (int j = 0; j < args.top_k; ++j) {
    const int place = args.places[token * args.top_k + j];
    if (place >= 0) values.store(args.gate_up.a.at<F16>(place, column));
  }
}

// The first product has waited for all before it, so only the results must come after the wait.
template <class T>
__global__ void __launch_bounds__(kThreads) add_up(const __grid_constant__ Args args) {
  constexpr int kLength = kVectorLength<T>, kBatch = 8;  // of pairs, whose loads overlap
  ptx::allow_next_kernel();
  const int token = blockIdx.x, column = own_column(), count = args.down.n - column;
  const Groups& groups = args.down.groups;
  Vector<T> added = {};
  if (count > 0 && args.residual.data) {
    const T* residual = args.residual.at<T>(token, column);
    added = args.has_whole_vectors
                ? Vector<T>::load(residual)
                : Vector<T>::of([&](int i) { return i < count ? to_float(residual[i]) : 0.0f; });
  }
  float sums[kLength] = {};
  for (int first = 0; first < args.top_k; first += kBatch) {
    // A lane looks up each pair.
    const int j = min(first + lane_index() % kBatch, args.top_k - 1), pair = token * args.top_k + j;
    const int place = groups.list ? max(args.places[pair], 0) : pair;
    const float given = *args.weights.at<float>(token, j);
    const float weight = groups.has(args.ids.at(token, j)) ? given : NAN;
    const T* rows[kBatch];
    float weights[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      rows[b] = args.down.out.at<T>(__shfl_sync(kAllLanes, place, b), count > 0 ? column : 0);
      weights[b] = __shfl_sync(kAllLanes, weight, b);
    }
    ptx::wait_for_previous_kernel();
    Vector<T> results[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) results[b] = Vector<T>::load(rows[b]);
#pragma unroll
    for (int i = 0; i < kBatch * kLength; ++i) {
      const int b = i / kLength;
      if (first + b < args.top_k)
        sums[i % kLength] = __fmaf_rn(weights[b], results[b][i % kLength], sums[i % kLength]);
    }
  }
  if (count <= 0) return;
  T* out = args.out.at<T>(token, column);
  if (args.has_whole_vectors)
    return Vector<T>::of([&](int i) { return sums[i] + added[i]; }).store(out);
#pragma unroll
  for (int i = 0; i < kLength; ++i) {
    if (i < count) out[i] = from_float<T>(sums[i] + added[i]);
  }
}

// Twice an expert's mean share, so that most experts are read once.
int choose_group_size(const Args& args) {
  int size = kSmallestGroups;
  while (size < kLargestGroups && size * args.gate_up.groups.experts / 2 < args.pairs()) size *= 2;
  return size;
}

}  // namespace

void run_cuda(Args args, const Stream& stream) {
  // With this many experts to a pair, sorting takes longer than reading the few repeats.
  constexpr int kSparse = 4;
  const bool sorts = args.tokens > 1 && args.pairs() > args.gate_up.groups.experts / kSparse;
  for (Groups* groups : {&args.gate_up.groups, &args.down.groups}) {
    groups->most_tokens = sorts ? choose_group_size(args) : kSmallestGroups;
    groups->count = sorts ? args.most_groups(groups->most_tokens) : args.pairs();
    groups->list = sorts ? args.groups : nullptr;
    groups->ids = args.ids, groups->top_k = Divisor(args.top_k);
  }
  if (sorts) {
    launch<sort>({1, kSortThreads}, stream, args);
    launch<spread>(by_vectors(args.tokens, args.gate_up.k), stream, args);
  } else {
    args.gate_up.a = args.x, args.gate_up.groups.shares_rows = true;
  }
  gemm_cuda(args.gate_up, stream);
  args.down.has_settled_weights = true;
  gemm_cuda(args.down, stream);
  dispatch_half(args.down.dtype, [&](auto type) {
    launch<add_up<decltype(type)>>(by_vectors(args.tokens, args.down.n), stream, args);
  });
}

}  // namespace qk::experts
