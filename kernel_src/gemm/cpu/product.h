// The product for one instruction set: see gemm.cpp. A task is a block of tokens, which its thread
// packs and keeps in L2, times a panel of weight rows. A tile of those rows stays in L1 while the
// block's tokens pass it, and meanwhile the next tile is fetched from memory.
#include "gemm/cpu/formats.h"

// A tile's sums fill three quarters of the registers, and its operands the rest.
constexpr int kTileRows = 4;
constexpr int kTileTokens = kRegisters * 3 / 4 / kTileRows;
constexpr int kPanelRows = 32;
constexpr int kMaxBlockTokens = 192;
// A chunk of a tile's weights fits L1, and a chunk of a block's tokens half of a small L2.
constexpr int kMaxChunk = 2048;
constexpr int kBlockBytes = kLanes * (24 << 10);

using Sums = float[kPanelRows];

// Rows of one weight, and where their products go in `out`.
struct Panel {
  Matrix weight;
  int column;
};

// Lines to ask for while a tile is multiplied: the same part of kTileRows rows.
struct Prefetch {
  const char* start;
  int64_t row_bytes;
  int step_bytes;
};

template <class Format>
struct Product {
  using T = typename Format::Element;
  static constexpr int kStep = Format::kStep;

  const GemmArgs& args;
  int steps, chunk_steps, blocks, panels = 0;

  explicit Product(const GemmArgs& args) : args(args), steps(ceil_div(args.k, kStep)) {
    const int chunks = std::max(1, ceil_div(args.k, kMaxChunk));
    chunk_steps = std::max(1, ceil_div(steps, chunks));
    blocks = ceil_div(args.m,
                      std::min<int>(kMaxBlockTokens, kBlockBytes / (chunk_steps * sizeof(Floats))));
    for (int p = 0; p < args.projections(); ++p) panels += ceil_div(args.b[p].rows, kPanelRows);
  }

  static Matrix panel_of(const Matrix& weight, int64_t first_row) {
    return {weight.at<T>(first_row, 0), std::min<int64_t>(kPanelRows, weight.rows - first_row),
            weight.stride};
  }

  Panel panel(int index) const {
    int column = 0;
    for (const Matrix* weight = args.b;; ++weight) {
      const int count = ceil_div(weight->rows, kPanelRows);
      if (index < count)
        return {panel_of(*weight, index * kPanelRows), column + index * kPanelRows};
      index -= count;
      column += weight->rows;
    }
  }

  // Lays each tile's tokens out in the order they are read: step by step, token by token.
  void pack(int first_token, int tokens, Floats* packed) const {
    const int whole = args.k / kStep;
    for (int tile = 0; tile < tokens; tile += kTileTokens) {
      const int count = std::min(kTileTokens, tokens - tile);
      for (int t = 0; t < count; ++t) {
        const T* row = args.a.at<T>(first_token + tile + t, 0);
        Floats* target = packed + int64_t(tile) * steps + t;
        for (int s = 0; s < whole; ++s, row += kStep, target += count)
          *target = Format::load_step(row);
        if (whole < steps) *target = load_short_step<Format>(row, args.k % kStep);
      }
    }
  }

  // Adds to `sums` the products of kTokens packed tokens with `length` elements of each row.
  template <int kTokens>
  static __attribute__((noinline)) void multiply_tile(const Floats* tokens,
                                                      const T* const (&rows)[kTileRows], int length,
                                                      Prefetch ahead, float* sums) {
    Floats lanes[kTokens][kTileRows] = {};
    int64_t k = 0;
    for (; k + kStep <= length; k += kStep, tokens += kTokens, ahead.start += ahead.step_bytes) {
      QK_UNROLL
      for (int r = 0; r < kTileRows; ++r) {
        __builtin_prefetch(ahead.start + r * ahead.row_bytes, 0, 2);
        const Floats weights = Format::load_step(rows[r] + k);
        QK_UNROLL
        for (int t = 0; t < kTokens; ++t)
          lanes[t][r] = Format::accumulate(tokens[t], weights, lanes[t][r]);
      }
    }
    QK_UNROLL
    for (int t = 0; t < kTokens; ++t, sums += kPanelRows) {
      store_as(sums,
               load_as<Quad>(sums) + sum_each(lanes[t][0], lanes[t][1], lanes[t][2], lanes[t][3]));
    }
  }

  template <int kTokens = kTileTokens, class... Arguments>
  static QK_INLINE void multiply_tile_of(int tokens, const Arguments&... arguments) {
    if (tokens == kTokens) return multiply_tile<kTokens>(arguments...);
    if constexpr (kTokens > 1) multiply_tile_of<kTokens - 1>(tokens, arguments...);
  }

  // `next` is the panel that this thread multiplies afterwards.
  void multiply_panel(const Floats* packed, int tokens, const Matrix& panel, const Matrix& next,
                      Sums* sums) const {
    memset(sums, 0, tokens * sizeof(Sums));
    const int whole = args.k / kStep, passes = ceil_div(tokens, kTileTokens);
    const int pace = ceil_div(kStep * int(sizeof(T)), passes);
    for (int step = 0, end; step < steps; step = end) {
      end = step < whole ? std::min(step + chunk_steps, whole) : steps;
      for (int row = 0; row < panel.rows; row += kTileRows) {
        const T* rows[kTileRows];
        T padded[kTileRows][kStep];
        for (int r = 0; r < kTileRows; ++r) {
          rows[r] = panel.at<T>(std::min<int64_t>(row + r, panel.rows - 1), step * kStep);
          if (step < whole) continue;
          memset(padded[r], 0, sizeof padded[r]);
          memcpy(padded[r], rows[r], args.k % kStep * sizeof(T));
          rows[r] = padded[r];
        }
        const T* ahead = row + kTileRows < panel.rows ? panel.at<T>(row + kTileRows, step * kStep)
                         : end < whole                ? panel.at<T>(0, end * kStep)
                                                      : next.at<T>(0, 0);
        Prefetch prefetch{reinterpret_cast<const char*>(ahead), panel.stride * int64_t(sizeof(T)),
                          pace};
        for (int token = 0; token < tokens; token += kTileTokens) {
          const int count = std::min(kTileTokens, tokens - token);
          multiply_tile_of(count, packed + int64_t(token) * steps + step * count, rows,
                           (end - step) * kStep, prefetch, &sums[token][row]);
          prefetch.start += (end - step) * pace;
        }
      }
    }
  }

  static void apply_gate(Sums* gates, const Sums* ups, int tokens) {
    for (int t = 0; t < tokens; ++t) {
      for (int i = 0; i < kPanelRows; i += kLanes) {
        const Floats gate = load(gates[t] + i);
        const Floats small = exp_of_negative(gate < 0 ? gate : -gate);
        store_as(gates[t] + i, (gate < 0 ? gate * small : gate) / (1 + small) * load(ups[t] + i));
      }
    }
  }

  void finish(const Sums* sums, int first_token, int tokens, const Panel& panel) const {
    for (int t = 0; t < tokens; ++t) {
      for (int i = 0; i < panel.weight.rows; i += simd::kLanes) {
        const int64_t token = first_token + t, column = panel.column + i,
                      count = panel.weight.rows - i;
        simd::Floats values = simd::load(sums[t] + i);
        if (args.bias) {
          values += args.fp32_bias
                        ? simd::load(static_cast<const float*>(args.bias) + column, count)
                        : simd::load(static_cast<const T*>(args.bias) + column, count);
        }
        if (args.residual.data) values += simd::load(args.residual.at<T>(token, column), count);
        args.fp32_out ? simd::store(args.out.at<float>(token, column), values, count)
                      : simd::store(args.out.at<T>(token, column), values, count);
      }
    }
  }

  void run(int64_t task, int64_t end_task) const {
    struct alignas(sizeof(Floats)) Slot {
      float lanes[kLanes];
    };
    const std::unique_ptr<Slot[]> buffer(new Slot[int64_t(ceil_div(args.m, blocks)) * steps]);
    Floats* packed = reinterpret_cast<Floats*>(buffer.get());
    alignas(sizeof(Floats)) Sums sums[kMaxBlockTokens], ups[kMaxBlockTokens];
    for (const int64_t first_task = task; task < end_task; ++task) {
      const int64_t block = task / panels;
      const int index = task % panels, first_token = block * args.m / blocks;
      const int tokens = (block + 1) * args.m / blocks - first_token;
      if (task == first_task || index == 0) pack(first_token, tokens, packed);
      const Panel current = panel(index), next = panel((index + 1) % panels);
      if (args.gated) {
        const Matrix up = panel_of(args.b[1], current.column);
        multiply_panel(packed, tokens, current.weight, up, sums);
        multiply_panel(packed, tokens, up, next.weight, ups);
        apply_gate(sums, ups, tokens);
      } else {
        multiply_panel(packed, tokens, current.weight, next.weight, sums);
      }
      finish(sums, first_token, tokens, current);
    }
  }
};

template <class Format>
void multiply(const GemmArgs& args, ParallelFor parallel_for) {
  const Product<Format> product(args);
  parallel_for(int64_t(product.blocks) * product.panels, int64_t(kPanelRows) * std::max(args.k, 1),
               [&](int64_t first, int64_t end) { product.run(first, end); });
}

void gemm(const GemmArgs& args, ParallelFor parallel_for) {
#if QK_VECTOR_BITS == 512
  if (args.dtype == DType::kBF16 && cpu_isa() == Isa::kAvx512Bf16) {
    return multiply<Paired>(args, parallel_for);
  }
#endif
  dispatch_float(args.dtype,
                 [&](auto type) { multiply<Widened<decltype(type)>>(args, parallel_for); });
}
