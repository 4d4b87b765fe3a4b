// The GEMM for every GPU from sm_80, from one token to any number, and for every weight format.
//
// A block owns one tile of `out`, and takes all of K through asynchronous copies and mma. Few
// tokens are bound by the read of the weights, so their tiles are thin and many, with deep stages.
// Many tokens are bound by the tensor cores.
//
// Every element is one accumulator that takes K in order, 16 at a time, as in Hopper's kernel.
#include <algorithm>
#include <array>
#include <cmath>
#include <tuple>

#include "common/launch.cuh"
#include "common/ptx/barrier.cuh"
#include "common/ptx/grid.cuh"
#include "gemm/families.h"
#include "gemm/sm80/consumer.cuh"
#include "gemm/sm80/producer.cuh"

namespace qk {
namespace sm80 {
namespace {

// Each list has a tile for every size of group.
// clang-format off
using PlainShapes = std::tuple<
    //           tile      warps  stages   copy warps
    Shape<Plain, 16,  16,  1, 1,  256, 4,  4>,
    Shape<Plain, 16,  32,  1, 2,  128, 5,  4>,
    Shape<Plain, 32,  64,  1, 4,  128, 4,  4>,
    Shape<Plain, 64,  64,  2, 2,  128, 3,  4>,
    Shape<Plain, 64,  128, 2, 2,  64,  4,  0>,
    Shape<Plain, 128, 96,  2, 2,  64,  3,  0>,
    Shape<Plain, 128, 128, 2, 2,  64,  3,  0>>;

// A warp takes all of a tile's tokens, so that no weight is unpacked twice.
template <class Format>
using PackedShapes = std::tuple<
    Shape<Format, 16,  32,  1, 2,  256, 5,  4>,
    Shape<Format, 32,  64,  1, 4,  128, 5,  4>,
    Shape<Format, 64,  128, 1, 4,  64,  4,  0>,
    Shape<Format, 128, 128, 1, 4,  64,  3,  0>>;
// clang-format on

// A band of tokens meets all the weights before the next band starts, so that it stays in L2.
template <class S>
QK_DEVICE Tile locate(const Params& params) {
  constexpr int kBand = 8;  // in tiles
  int row = 0, column = blockIdx.x;
  if (params.token_tiles > 1) {
    const int first = blockIdx.x / params.weight_tiles / kBand * kBand;
    const int within = blockIdx.x - first * params.weight_tiles;
    const int band = min(kBand, params.token_tiles - first);
    row = first + within % band, column = within / band;
  }
  const GemmArgs& args = params.args;
  const WeightTile weights(args, column, params.weight_rows);
  if (args.groups) {
    ptx::wait_for_previous_kernel();
    return {weights, args.groups[row]};
  }
  const int token = row * S::kTokens;
  return {weights, {0, min(S::kTokens, args.m - token), token, token}};
}

// One barrier a stage says both that it has landed, and that the one before it has been read.
template <class T, class S>
__global__ void __launch_bounds__(S::kWarps* kWarpSize, 1)
    gemm(const __grid_constant__ Params params) {
  extern __shared__ __align__(kLineBytes) char shared[];
  constexpr int kSlices = Consumer<T, S>::kSlices;
  constexpr bool kAllCopy = S::kCopyWarps == 0;
  const GemmArgs& args = params.args;
  const Tile tile = locate<S>(params);
  ptx::allow_next_kernel();
  if (tile.group.tokens == 0) return;
  const uint32_t ring = ptx::shared_address(shared);
  const bool only_copies = threadIdx.x >= S::kMmaWarps * kWarpSize;
  Producer<T, S> producer(args, tile, ring);
  ptx::wait_for_previous_kernel();

  if (kAllCopy || only_copies) producer.fill_all_stages_but_one();
  if (!kAllCopy && only_copies) {
#pragma unroll 1
    for (int column = 0; column < args.k; column += S::kDepth) {
      producer.wait_for_oldest_stage();
      ptx::sync_from_anywhere();
      producer.copy();
    }
    return;
  }

  Consumer<T, S> consumer(args, tile, ring);
#pragma unroll 1
  for (int column = 0; column < args.k; column += S::kDepth) {
    if constexpr (kAllCopy) producer.wait_for_oldest_stage();
    kAllCopy ? __syncthreads() : ptx::sync_from_anywhere();
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      consumer.turn(slice);
      if constexpr (kAllCopy) producer.template copy<kSlices>(slice);
    }
  }
  if constexpr (kAllCopy) ptx::wait_for_copies<0>();
  consumer.finish();
}

template <class S>
Params cut(const GemmArgs& args) {
  const int rows = args.gated ? S::kRows / 2 : S::kRows;
  const int token_tiles = args.groups ? args.groups.count : ceil_div(args.m, S::kTokens);
  return {args, token_tiles, count_weight_tiles(args, rows), Divisor(rows)};
}

// For each 16 of K, a multiprocessor takes about a cycle for an mma, and one to copy two rows.
template <class S>
Tiling describe(const GemmArgs& args, const Gpu& gpu) {
  constexpr int kCycles = S::kTokens / kMmaRows * S::kRows / 8 + (S::kTokens + S::kRows) / 2;
  const Params params = cut<S>(args);
  const double turns =
      ceil_div(int64_t(params.token_tiles) * params.weight_tiles, gpu.multiprocessors);
  const bool fits = !args.groups || args.groups.most_tokens == S::kTokens;
  const double cycles = fits ? turns * ceil_div(args.k, kMmaDepth) * kCycles : INFINITY;
  return {true, S::kRows, 1, S::kTokens, 1, 1, cycles};
}

template <class... S>
auto tilings(const GemmArgs& args, const Gpu& gpu, std::tuple<S...>) {
  return std::array{describe<S>(args, gpu)...};
}

template <size_t kShapes>
size_t choose(const std::array<Tiling, kShapes>& all) {
  if (forced_gemm_tiling >= 0) return check_forced_tiling(kShapes), forced_gemm_tiling;
  const auto is_faster = [](const Tiling& a, const Tiling& b) { return a.cycles < b.cycles; };
  return std::min_element(all.begin(), all.end(), is_faster) - all.begin();
}

template <class T, class S>
void launch_shape(const GemmArgs& args, const Stream& stream) {
  const Params params = cut<S>(args);
  const LaunchShape shape{unsigned(params.token_tiles) * params.weight_tiles, S::kWarps * kWarpSize,
                          S::kSharedBytes};
  launch<gemm<T, S>>(shape, stream, params);
}

template <class T, class... S>
void launch_chosen(const GemmArgs& args, const Stream& stream, std::tuple<S...> shapes) {
  constexpr std::array kLaunchers{launch_shape<T, S>...};
  kLaunchers[choose(tilings(args, stream.gpu, shapes))](args, stream);
}

}  // namespace
}  // namespace sm80

void gemm_sm80(const GemmArgs& args, const Stream& stream) {
  dispatch_half(args.dtype, [&](auto type) {
    using T = decltype(type);
    if (args.format == WeightFormat::kPlain) {
      return sm80::launch_chosen<T>(args, stream, sm80::PlainShapes{});
    }
    dispatch_packed(args.format, [&](auto format) {
      sm80::launch_chosen<T>(args, stream, sm80::PackedShapes<decltype(format)>{});
    });
  });
}

std::vector<Tiling> list_sm80_tilings(const GemmArgs& args, const Gpu& gpu) {
  const auto list = [&](auto shapes) {
    const auto all = sm80::tilings(args, gpu, shapes);
    return std::vector<Tiling>(all.begin(), all.end());
  };
  // The formats' tiles are alike.
  return args.format == WeightFormat::kPlain ? list(sm80::PlainShapes{})
                                             : list(sm80::PackedShapes<Fp8>{});
}

}  // namespace qk
