// Attention on the CPU. One thread takes a query through its context, a tile of keys at a time, so
// its bits depend on nothing else.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <vector>

#include "attention/attention.h"
#include "common/simd.h"

namespace qk {
namespace {

using simd::Floats;
using simd::kLanes;

constexpr int kTile = 64;

template <class T>
QK_HOST_DEVICE void attend(const AttentionArgs& args, const Sequence& sequence, int row, int head,
                           float* query, float* sums) {
  const int head_dim = args.shape.head_dim, kv_head = head / args.shape.group();
  const auto for_each_vector = [&](auto f) {
    for (int i = 0; i < head_dim; i += kLanes) f(i, head_dim - i);
  };
  const auto cached = [&](const Heads& cache, int token) {
    return cache.at<T>(args.batch.page_of(sequence, token), kv_head,
                       args.batch.slot_of(sequence, token));
  };
  for_each_vector([&](int i, int count) {
    simd::store(query + i, simd::load(args.q.at<T>(row, head) + i, count));
    simd::store(sums + i, Floats{});
  });
  const int context = sequence.is_valid() ? sequence.context_of(row) : 0;
  float top = -FLT_MAX, total = 0, scores[kTile];
  for (int first = 0; first < context; first += kTile) {
    const int keys = std::min(kTile, context - first);
    const float old_top = top;
    for (int key = 0; key < keys; ++key) {
      const T* values = cached(args.cache.keys, first + key);
      Floats dot{};
      for_each_vector(
          [&](int i, int count) { dot += simd::load(query + i) * simd::load(values + i, count); });
      float score = 0;
      for (int lane = 0; lane < kLanes; ++lane) score += dot[lane];
      top = std::max(top, scores[key] = score * args.scale);
    }
    const float shrink = std::exp(old_top - top);
    total *= shrink;
    for_each_vector([&](int i, int) { simd::store(sums + i, simd::load(sums + i) * shrink); });
    for (int key = 0; key < keys; ++key) {
      const T* values = cached(args.cache.values, first + key);
      const float weight = std::exp(scores[key] - top);
      total += weight;
      for_each_vector([&](int i, int count) {
        simd::store(sums + i, simd::load(sums + i) + weight * simd::load(values + i, count));
      });
    }
  }
  for_each_vector([&](int i, int count) {
    simd::store(args.out.at<T>(row, head) + i, simd::load(sums + i) / total, count);
  });
}

// Tasks are numbered by head, and then by row.
QK_CPU_CLONES void attend_all(const AttentionArgs& args, int64_t first, int64_t end) {
  std::vector<float> query(round_up(args.shape.head_dim, kLanes)), sums(query.size());
  dispatch_float(args.shape.dtype, [&](auto type) {
    for (int64_t task = first; task < end; ++task) {
      const int head = int(task / args.batch.rows), row = int(task % args.batch.rows);
      Sequence sequence = args.batch.owner_of(row);
      if (!args.batch.has_pages(args.cache, sequence)) sequence.length = 0;
      attend<decltype(type)>(args, sequence, row, head, query.data(), sums.data());
    }
  });
}

}  // namespace

void attention_cpu(const AttentionArgs& args, ParallelFor parallel_for) {
  parallel_for(int64_t(args.batch.rows) * args.shape.q_heads,
               int64_t(args.batch.capacity) * args.shape.head_dim,
               [&](int64_t first, int64_t end) { attend_all(args, first, end); });
}

}  // namespace qk
