// One task of attention, for one instruction set: see cpu.cpp. A tile's keys are widened into L1
// and all queries pass them. Then its values take their place.
#include "common/cpu/formats.h"

constexpr int kTileKeys = 32;
// The registers hold the sums of a few queries with four keys, or with four vectors of the values.
constexpr int kColumns = 4;
constexpr int kPassQueries = kRegisters * 3 / 4 / kColumns;

// A query's softmax, over the tiles so far.
struct alignas(sizeof(Floats)) Softmax {
  float weights[kTileKeys];  // of this tile's keys; their scores until update()
  float totals[kLanes] = {};
  float top = -FLT_MAX;
  float shrink;  // of the earlier tiles' weights, as `top` rose
  int keys;      // how many of this tile's the query attends to

  QK_CALL void update(float scale) {
    constexpr int kVectors = kTileKeys / kLanes;
    Floats scores[kVectors], tops = splat(top);
    QK_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      scores[i] = lane_numbers() < keys - i * kLanes ? load(weights + i * kLanes) * scale
                                                     : splat(-INFINITY);
      tops = scores[i] > tops ? scores[i] : tops;
    }
    const float new_top = max_lane(tops);
    shrink = new_top == top ? 1 : exp_of_negative(splat(top - new_top))[0];
    top = new_top;
    Floats sums = load(totals) * shrink;
    QK_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const Floats weight = exp_of_negative(scores[i] - top);
      store_as(weights + i * kLanes, weight);
      sums += weight;
    }
    store_as(totals, sums);
  }
};

// A query, a key, a value and a query's sums each take `width` vectors.
template <int kQueries>
QK_CALL void score_keys(const Floats* queries, const Floats* keys, int64_t width, Softmax* rows) {
  for (int key = 0; key < rows[kQueries - 1].keys; key += kColumns, keys += kColumns * width) {
    Floats lanes[kQueries][kColumns] = {};
    for (int64_t i = 0; i < width; ++i) {
      QK_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        QK_UNROLL
        for (int q = 0; q < kQueries; ++q)
          lanes[q][c] = multiply_add(queries[q * width + i], keys[c * width + i], lanes[q][c]);
      }
    }
    QK_UNROLL
    for (int q = 0; q < kQueries; ++q)
      store_as(rows[q].weights + key, sum_each(lanes[q][0], lanes[q][1], lanes[q][2], lanes[q][3]));
  }
}

// The queries attend to equally many keys.
template <int kQueries>
QK_CALL void add_values(const Softmax* rows, const Floats* values, int64_t width, Floats* sums) {
  for (int64_t i = 0; i < width; i += kColumns) {
    Floats lanes[kQueries][kColumns];
    QK_UNROLL
    for (int q = 0; q < kQueries; ++q) {
      QK_UNROLL
      for (int c = 0; c < kColumns; ++c) lanes[q][c] = sums[q * width + i + c] * rows[q].shrink;
    }
    for (int64_t key = 0; key < rows->keys; ++key) {
      QK_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        QK_UNROLL
        for (int q = 0; q < kQueries; ++q) {
          lanes[q][c] =
              multiply_add(splat(rows[q].weights[key]), values[key * width + i + c], lanes[q][c]);
        }
      }
    }
    QK_UNROLL
    for (int q = 0; q < kQueries; ++q) {
      QK_UNROLL
      for (int c = 0; c < kColumns; ++c) sums[q * width + i + c] = lanes[q][c];
    }
  }
}

// Widens some keys or values that lie `stride` apart, and asks memory for as many at `next`.
template <class T>
QK_CALL void widen_rows(const T* row, const T* next, int64_t stride, int rows, int length,
                        Floats* target, int64_t width) {
  constexpr int kLine = 64 / sizeof(T);
  for (; rows > 0; --rows, row += stride, next += stride, target += width) {
    int i = 0;
    for (; i + kLine <= length; i += kLine) {
      __builtin_prefetch(next + i);
      QK_UNROLL
      for (int v = 0; v < kLine / kLanes; ++v) target[i / kLanes + v] = load(row + i + v * kLanes);
    }
    if (i < length) pack_row<Widened<T>>(row + i, length - i, target + i / kLanes);
  }
}

class Task {
  const AttentionArgs& args;
  const Run& run;
  const int kv_head, group = args.shape.group(), count = run.rows * group;
  const int64_t width = round_up(ceil_div(args.shape.head_dim, kLanes), kColumns);
  const int64_t size = (2 * count + kTileKeys) * width;
  const Scratch scratch{size};
  Floats *const queries = scratch.data(), *const sums = queries + count * width;
  Floats* const tile = sums + count * width;
  std::vector<Softmax> softmaxes = std::vector<Softmax>(count);

  int context_of(int query) const {
    return run.sequence.is_valid() ? run.sequence.context_of(run.first_row + query / group) : 0;
  }

  template <class T>
  T* head_of(const Heads& heads, int query) const {
    return heads.at<T>(run.first_row + query / group, kv_head * group + query % group);
  }

  template <class T>
  const T* cached(const Heads& cache, int token) const {
    return cache.at<T>(args.batch.page_of(run.sequence, token), kv_head,
                       args.batch.slot_of(run.sequence, token));
  }

  // No octet of tokens crosses a page's end.
  QK_CALL void read_tile(const Heads& cache, int first) const {
    const int left = context_of(count - 1) - first;
    dispatch_float(args.shape.dtype, [&](auto type) {
      using T = decltype(type);
      for (int key = 0; key < std::min(left, kTileKeys); key += kOctet) {
        const int next = key + kTileKeys < left ? key + kTileKeys : key;
        widen_rows(cached<T>(cache, first + key), cached<T>(cache, first + next), cache.slot_stride,
                   std::min(left - key, kOctet), args.shape.head_dim, tile + key * width, width);
      }
    });
  }

  void attend_to_tile(int first) {
    int begin = 0;
    while (context_of(begin) <= first) begin += group;
    for (int q = begin; q < count; ++q)
      softmaxes[q].keys = std::min(kTileKeys, context_of(q) - first);

    read_tile(args.cache.keys, first);
    for (int q = begin; q < count; q += kPassQueries) {
      dispatch_count<kPassQueries>(std::min(kPassQueries, count - q), [&](auto constant) {
        score_keys<constant()>(queries + q * width, tile, width, &softmaxes[q]);
      });
    }
    for (int q = begin; q < count; ++q) softmaxes[q].update(args.scale);

    read_tile(args.cache.values, first);
    // A weight of zero would not hide a later token whose value is NaN.
    for (int q = begin, together; q < count; q += together) {
      together = std::min(kPassQueries, count - q);
      while (softmaxes[q + together - 1].keys != softmaxes[q].keys) --together;
      dispatch_count<kPassQueries>(together, [&](auto constant) {
        add_values<constant()>(&softmaxes[q], tile, width, sums + q * width);
      });
    }
  }

  // A query with no keys gets 0 / 0.
  template <class T>
  void write(int query) const {
    float total = 0;
    for (const float lane : softmaxes[query].totals) total += lane;
    const float* values = reinterpret_cast<const float*>(sums + query * width);
    for (int i = 0; i < args.shape.head_dim; i += simd::kLanes) {
      simd::store(head_of<T>(args.out, query) + i, simd::load(values + i) / total,
                  args.shape.head_dim - i);
    }
  }

 public:
  Task(const AttentionArgs& args, const Run& run, int kv_head)
      : args(args), run(run), kv_head(kv_head) {}

  void attend() {
    std::fill_n(scratch.data(), size, Floats{});
    dispatch_float(args.shape.dtype, [&](auto type) {
      using T = decltype(type);
      for (int q = 0; q < count; ++q)
        pack_row<Widened<T>>(head_of<T>(args.q, q), args.shape.head_dim, queries + q * width);
    });
    for (int64_t first = 0; first < context_of(count - 1); first += kTileKeys)
      attend_to_tile(int(first));
    dispatch_float(args.shape.dtype, [&](auto type) {
      for (int q = 0; q < count; ++q) write<decltype(type)>(q);
    });
  }
};

void attend(const AttentionArgs& args, const Run& run, int kv_head) {
  Task(args, run, kv_head).attend();
}
