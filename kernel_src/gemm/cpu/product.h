// The product for one instruction set: see gemm.cpp. A task is a block of tokens, which its thread
// packs and keeps in L2, times a panel of weight rows. A tile of those rows stays in L1 while the
// block's tokens pass it, and meanwhile the next tile is fetched from memory.
#include "common/cpu/formats.h"
#include "gemm/cpu/unpack.h"

// A weight is cut into this many strips of rows, and a tile takes one row from each. Memory serves
// a few long streams faster than the short ones that neighbouring rows would make.
constexpr int kStrips = 4;
// A tile's sums fill three quarters of the registers, and its operands the rest.
constexpr int kTileTokens = kRegisters * 3 / 4 / kStrips;
constexpr int kPanelTiles = simd::kLanes;
// A chunk of a tile's weights fills half of a small L1, and a chunk of a block's tokens fits L2.
constexpr int kMaxChunkSteps = (16 << 10) / kStrips / sizeof(Floats);
constexpr int kBlockVectors = 6144;
constexpr int kMaxBlockTokens = 192;
// From this many passes of tokens, it is quicker to widen a chunk once than in each pass.
constexpr int kPassesToWiden = 8;
// A lone pass reads each weight once, so it fetches only far enough ahead to hide memory's latency.
constexpr int kStreamAheadBytes = 1536;

// One token's products with a panel.
struct alignas(sizeof(Floats)) Sums {
  Quad of_tile[kPanelTiles];
};

struct Panel {
  const Matrix* weight;
  int64_t first_row, strip_rows;
  int64_t weight_column;  // where the weight's products start in `out`

  int64_t row(int strip, int tile) const { return first_row + strip * strip_rows + tile; }

  // Rows past the weight's end repeat its last, and their sums are never stored.
  int64_t row_to_read(int strip, int tile) const {
    return std::min(row(strip, tile), weight->rows - 1);
  }
};

int count_panels(const Matrix& weight) { return ceil_div(weight.rows, kStrips * kPanelTiles); }

Panel find_panel(const GemmArgs& args, int index) {
  const Matrix* weight = args.b;
  int64_t column = 0;
  for (; index >= count_panels(*weight); ++weight) {
    index -= count_panels(*weight);
    column += weight->rows;
  }
  return {weight, index * kPanelTiles, count_panels(*weight) * kPanelTiles, column};
}

// Some steps of a tile's rows. While they are multiplied, what is read next is fetched. Pass it by
// reference: a copy's wide loads wait for its narrow stores, and so for the whole tile before.
struct Chunk {
  const void* rows[kStrips];
  const char* next[kStrips];
  int steps;
};

// Adds to `sums` the products of kTokens packed tokens with a chunk. It fetches from `ahead` bytes
// into `chunk.next`, and `pace` bytes further at each step.
template <class Format, int kTokens>
QK_INLINE void add_products(const Floats* tokens, const Chunk& chunk, int64_t ahead, int64_t pace,
                            Quad* sums) {
  Floats lanes[kTokens][kStrips] = {};
  for (int64_t step = 0; step < chunk.steps; ++step, tokens += kTokens, ahead += pace) {
    QK_UNROLL
    for (int r = 0; r < kStrips; ++r) {
      __builtin_prefetch(chunk.next[r] + ahead);
      const auto* row = static_cast<const typename Format::Element*>(chunk.rows[r]);
      const Floats weights = Format::load_step(row + step * Format::kStep);
      QK_UNROLL
      for (int t = 0; t < kTokens; ++t)
        lanes[t][r] = Format::accumulate(tokens[t], weights, lanes[t][r]);
    }
  }
  QK_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    sums[t * kPanelTiles] += sum_each(lanes[t][0], lanes[t][1], lanes[t][2], lanes[t][3]);
  }
}

template <class Format, int kTokens>
QK_CALL void multiply_tile(const Floats* tokens, const Chunk& chunk, int64_t ahead, int64_t pace,
                           Quad* sums) {
  add_products<Format, kTokens>(tokens, chunk, ahead, pace, sums);
}

// The same sums for a lone pass over a whole panel. Memory sets the pace, and idles during any work
// between two tiles, so this makes no calls.
template <class Format, int kTokens>
QK_CALL void stream_panel(const Floats* tokens, const Panel& panel, int steps, int chunk_steps,
                          Quad* sums) {
  using T = typename Format::Element;
  for (int tile = 0; tile < kPanelTiles; ++tile) {
    for (int step = 0; step < steps; step += chunk_steps) {
      Chunk chunk{{}, {}, std::min(chunk_steps, steps - step)};
      QK_UNROLL
      for (int r = 0; r < kStrips; ++r) {
        chunk.rows[r] = panel.weight->at<T>(panel.row_to_read(r, tile), step * Format::kStep);
        chunk.next[r] = static_cast<const char*>(chunk.rows[r]);
      }
      add_products<Format, kTokens>(tokens + int64_t(step) * kTokens, chunk, kStreamAheadBytes,
                                    Format::kStep * sizeof(T), sums + tile);
    }
  }
}

// The same sums for one token and whole runs of a packed weight, which is unpacked in registers.
template <class Packed, class Format>
QK_CALL void multiply_runs(const GemmArgs& args, const Floats* token, const Panel& panel, int tile,
                           int column, int end, Quad* sums) {
  constexpr int kRunBytes = kRun * Packed::kBits / 8, kRunSteps = kRun / Format::kStep;
  const Scales& scales = args.scales[panel.weight - args.b];
  const char* codes[kStrips];
  const uint32_t* words[kStrips];
  for (int r = 0; r < kStrips; ++r) {
    codes[r] = panel.weight->at<char>(panel.row_to_read(r, tile), 0);
    words[r] = scales.of_row<Packed>(panel.row_to_read(r, tile));
    __builtin_prefetch(words[r] + kStreamAheadBytes / 8);
  }
  Floats lanes[kStrips] = {};
  for (int64_t run = column / kRun; run < end / kRun;) {
    const int64_t block = run >> (args.block_shift - kRunShift);
    const int64_t stop =
        std::min<int64_t>(end / kRun, (block + 1) << (args.block_shift - kRunShift));
    using Unpacker = Block<Packed, Format>;
    const Unpacker unpackers[kStrips] = {Unpacker(words[0][block]), Unpacker(words[1][block]),
                                         Unpacker(words[2][block]), Unpacker(words[3][block])};
    for (; run < stop; ++run, token += kRunSteps) {
      QK_UNROLL
      for (int r = 0; r < kStrips; ++r) {
        __builtin_prefetch(codes[r] + run * kRunBytes + kStreamAheadBytes);
        Floats steps[kRunSteps];
        unpackers[r].unpack(codes[r] + run * kRunBytes, steps);
        QK_UNROLL
        for (int s = 0; s < kRunSteps; ++s)
          lanes[r] = Format::accumulate(token[s], steps[s], lanes[r]);
      }
    }
  }
  *sums += sum_each(lanes[0], lanes[1], lanes[2], lanes[3]);
}

QK_CALL void apply_gate(Sums* gates, const Sums* ups, int tokens) {
  for (int t = 0; t < tokens; ++t) {
    for (int tile = 0; tile < kPanelTiles; tile += kLanes / kStrips) {
      const Floats gate = load_as<Floats>(gates[t].of_tile + tile);
      const Floats small = exp_of_negative(gate < 0 ? gate : -gate);
      const Floats silu = (gate < 0 ? gate * small : gate) / (1 + small);
      store_as(gates[t].of_tile + tile, silu * load_as<Floats>(ups[t].of_tile + tile));
    }
  }
}

// Adds the bias and the residual, and rounds into `out`.
template <class T>
QK_CALL void finish(const GemmArgs& args, const Panel& panel, const Sums* sums, int first_token,
                    int tokens) {
  for (int strip = 0; strip < kStrips; ++strip) {
    const int64_t column = panel.weight_column + panel.row(strip, 0);
    const int64_t count = panel.weight->rows - panel.row(strip, 0);
    if (count <= 0) return;
    const simd::Floats bias = !args.bias ? simd::Floats{}
                              : args.fp32_bias
                                  ? simd::load(static_cast<const float*>(args.bias) + column, count)
                                  : simd::load(static_cast<const T*>(args.bias) + column, count);
    for (int token = first_token; token < first_token + tokens; ++token) {
      simd::Floats values;
      QK_UNROLL
      for (int tile = 0; tile < kPanelTiles; ++tile)
        values[tile] = sums[token - first_token].of_tile[tile][strip];
      values += bias;
      if (args.residual.data) values += simd::load(args.residual.at<T>(token, column), count);
      args.fp32_out ? simd::store(args.out.at<float>(token, column), values, count)
                    : simd::store(args.out.at<T>(token, column), values, count);
    }
  }
}

template <class Format>
class Product {
  using T = typename Format::Element;
  static constexpr int kStep = Format::kStep;

  const GemmArgs& args;
  const int steps = ceil_div(args.k, kStep);
  const int chunks = std::max(1, ceil_div(steps, kMaxChunkSteps));
  const int chunk_steps = round_up(std::max(1, ceil_div(steps, chunks)), kRun / kStep);
  const int blocks = ceil_div(args.m, std::min(kMaxBlockTokens, kBlockVectors / chunk_steps));
  const int panels = count_panels(args.b[0]) +
                     (args.gated ? 0 : count_panels(args.b[1]) + count_panels(args.b[2]));

  // Lays each tile's tokens out in the order they are read: step by step, token by token.
  void pack(int first_token, int tokens, Floats* packed) const {
    for (int tile = 0; tile < tokens; tile += kTileTokens) {
      const int count = std::min(kTileTokens, tokens - tile);
      for (int t = 0; t < count; ++t) {
        pack_row<Format>(args.a.at<T>(first_token + tile + t, 0), args.k,
                         packed + int64_t(tile) * steps + t, count);
      }
    }
  }

  // Passes all tokens by a chunk that starts at `step`, and that is read in the format Read.
  template <class Read>
  void pass_tokens(const Floats* packed, int tokens, const Chunk& chunk, int64_t step,
                   Quad* sums) const {
    const int pace = ceil_div(kStep * int(sizeof(T)), ceil_div(tokens, kTileTokens));
    for (int token = 0, ahead = 0; token < tokens; token += kTileTokens) {
      const int count = std::min(kTileTokens, tokens - token);
      dispatch_count<kTileTokens>(count, [&](auto constant) {
        multiply_tile<Read, constant()>(packed + int64_t(token) * steps + step * count, chunk,
                                        ahead, pace, sums + token * kPanelTiles);
      });
      ahead += chunk.steps * pace;
    }
  }

  // The chunk has `length` elements of each row. It is copied to widen it, or to fill a last step.
  QK_CALL void multiply_chunk(const Floats* packed, int tokens, const Chunk& chunk, int step,
                              int length, Quad* sums) const {
    const bool widen = Format::kConverts && tokens >= kPassesToWiden * kTileTokens;
    if (!widen && length % kStep == 0)
      return pass_tokens<Format>(packed, tokens, chunk, step, sums);
    Floats copy[kStrips][kMaxChunkSteps];
    Chunk copied{{}, {}, chunk.steps};
    for (int r = 0; r < kStrips; ++r) {
      pack_row<Format>(static_cast<const T*>(chunk.rows[r]), length, copy[r]);
      copied.rows[r] = copy[r], copied.next[r] = chunk.next[r];
    }
    pass_tokens<typename Format::Packed>(packed, tokens, copied, step, sums);
  }

  // The same for a packed weight, whose chunk lives in L1 alone.
  QK_CALL void multiply_packed_chunk(const Floats* packed, int tokens, const Panel& panel, int tile,
                                     int step, int length, Quad* sums) const {
    if (tokens == 1 && length % kRun == 0) {
      return dispatch_packed(args.format, [&](auto format) {
        multiply_runs<decltype(format), Format>(args, packed + step, panel, tile, step * kStep,
                                                step * kStep + length, sums);
      });
    }
    Floats copy[kStrips][kMaxChunkSteps];
    Chunk chunk{{}, {}, ceil_div(length, kStep)};
    for (int r = 0; r < kStrips; ++r) {
      dispatch_packed(args.format, [&](auto format) {
        unpack_row<decltype(format), Format>(args, panel.weight - args.b,
                                             panel.row_to_read(r, tile), step * kStep,
                                             step * kStep + length, copy[r]);
      });
      chunk.rows[r] = copy[r], chunk.next[r] = reinterpret_cast<const char*>(copy[r]);
    }
    pass_tokens<typename Format::Packed>(packed, tokens, chunk, step, sums);
  }

  QK_CALL void multiply_panel(const Floats* packed, int tokens, const Panel& panel,
                              Sums* sums) const {
    std::fill_n(sums, tokens, Sums{});
    if (args.format == WeightFormat::kPlain && tokens <= kTileTokens && args.k % kStep == 0) {
      return dispatch_count<kTileTokens>(tokens, [&](auto constant) {
        stream_panel<Format, constant()>(packed, panel, steps, chunk_steps, sums->of_tile);
      });
    }
    const Matrix& weight = *panel.weight;
    // Rows are read from end to end if L2 holds that much of the tokens, else a chunk of each in
    // turn.
    const int group = int64_t(tokens) * steps <= kBlockVectors ? 1 : kPanelTiles;
    for (int first = 0; first < kPanelTiles; first += group) {
      for (int step = 0; step < steps; step += chunk_steps) {
        const int length = std::min(chunk_steps * kStep, args.k - step * kStep);
        for (int tile = first; tile < first + group; ++tile) {
          if (args.format != WeightFormat::kPlain) {
            multiply_packed_chunk(packed, tokens, panel, tile, step, length, sums->of_tile + tile);
            continue;
          }
          const int64_t to_next = [&]() -> int64_t {
            if (tile + 1 < first + group) return weight.stride;
            if (step + chunk_steps < steps) return length - (group - 1) * weight.stride;
            return weight.stride - step * kStep;
          }();
          Chunk chunk{{}, {}, ceil_div(length, kStep)};
          for (int r = 0; r < kStrips; ++r) {
            const T* row = weight.at<T>(panel.row_to_read(r, tile), step * kStep);
            chunk.rows[r] = row, chunk.next[r] = reinterpret_cast<const char*>(row + to_next);
          }
          multiply_chunk(packed, tokens, chunk, step, length, sums->of_tile + tile);
        }
      }
    }
  }

  void run_tasks(int64_t first_task, int64_t end_task) const {
    const Scratch packed(int64_t(ceil_div(args.m, blocks)) * steps);
    Sums sums[kMaxBlockTokens], ups[kMaxBlockTokens];
    for (int64_t task = first_task; task < end_task; ++task) {
      const int64_t block = task / panels;
      const int first_token = block * args.m / blocks;
      const int tokens = (block + 1) * args.m / blocks - first_token;
      if (task == first_task || task % panels == 0) pack(first_token, tokens, packed.data());
      Panel panel = find_panel(args, task % panels);
      multiply_panel(packed.data(), tokens, panel, sums);
      if (args.gated) {
        panel.weight = &args.b[1];
        multiply_panel(packed.data(), tokens, panel, ups);
        apply_gate(sums, ups, tokens);
      }
      finish<T>(args, panel, sums, first_token, tokens);
    }
  }

 public:
  explicit Product(const GemmArgs& args) : args(args) {}

  void run(ParallelFor parallel_for) const {
    parallel_for(int64_t(blocks) * panels, int64_t(kStrips * kPanelTiles) * std::max(args.k, 1),
                 [&](int64_t first, int64_t end) { run_tasks(first, end); });
  }
};

void gemm(const GemmArgs& args, ParallelFor parallel_for) {
  dispatch_format(args.dtype,
                  [&](auto format) { Product<decltype(format)>(args).run(parallel_for); });
}
