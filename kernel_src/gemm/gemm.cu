// The decode kernel for every GPU from sm_80, and the choice between it and Hopper's.
//
// A block owns 16 rows of the weights and all tokens. Its warps take turns along K, load operands
// from global memory straight into the registers that mma reads, and add their sums in a fixed
// order at the end. The weights are read once, and that read bounds the speed. Nothing about the
// order of the sum depends on the number of tokens.
#include "common/launch.cuh"
#include "common/ptx/grid.cuh"
#include "common/ptx/mma.cuh"
#include "common/warp.cuh"
#include "gemm/tiles.cuh"

namespace qk {
namespace {

constexpr int kWarps = 8;
constexpr int kTileRows = 16;
constexpr int kMaxTokens = 64;  // beyond this the tokens' traffic, not the weights', sets the pace
constexpr int kStep = 32;       // of K: one vector in each of the four lanes that share a row
constexpr int kStepsInFlight = 4;

// This warp's part of a tile's products. A lane takes eight consecutive values of K where mma
// expects scattered ones; both operands are permuted alike, so the sum has the same terms.
template <class T, int kOctets>
QK_DEVICE void multiply(float (&sums)[kOctets][4], const GemmArgs& args, const Matrix& b,
                        int first_row) {
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const auto load = [&](const Matrix& matrix, int row, int column) {
    const bool inside = row < matrix.rows && column < args.k;
    return inside ? Vector<T>::load(matrix.at<T>(row, column)) : Vector<T>{};
  };
  constexpr int kTurn = kStep * kStepsInFlight;
  for (int start = warp * kTurn; start < args.k; start += kWarps * kTurn) {
    const int column = start + lane % 4 * kVectorLength<T>;
    Vector<T> upper[kStepsInFlight], lower[kStepsInFlight];
#pragma unroll
    for (int s = 0; s < kStepsInFlight; ++s) {
      upper[s] = load(b, first_row + lane / 4, column + s * kStep);
      lower[s] = load(b, first_row + lane / 4 + 8, column + s * kStep);
    }
#pragma unroll
    for (int s = 0; s < kStepsInFlight; ++s) {
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        const Vector<T> token = load(args.a, octet * 8 + lane / 4, column + s * kStep);
#pragma unroll
        for (int w = 0; w < 4; w += 2) {
          ptx::mma<T>(sums[octet], upper[s].word[w], lower[s].word[w], upper[s].word[w + 1],
                      lower[s].word[w + 1], token.word[w], token.word[w + 1]);
        }
      }
    }
  }
}

template <class T, int kOctets>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    gemm_decode(const __grid_constant__ GemmArgs args) {
  constexpr int kElements = kOctets * 8 * kTileRows;
  constexpr int kPerThread = ceil_div(kElements, kWarps * kWarpSize);
  __shared__ float parts[kWarps][kElements];
  ptx::allow_next_kernel();
  constexpr Divisor kRows(kTileRows);
  const WeightTile tile(args, blockIdx.x, kRows);
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  ptx::wait_for_previous_kernel();

  float results[kPerThread] = {};
#pragma unroll 1
  for (int pass = 0; pass <= args.gated; ++pass) {
    float sums[kOctets][4] = {};
    multiply<T>(sums, args, args.b[tile.projection + pass], tile.first_row);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kOctets * 4; ++i) {
      const int token = i / 4 * 8 + lane % 4 * 2 + i % 2, row = lane / 4 + i % 4 / 2 * 8;
      parts[warp][token * kTileRows + row] = sums[i / 4][i % 4];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      float sum = 0;
      for (int w = 0; w < kWarps; ++w) sum += parts[w][(i * blockDim.x + threadIdx.x) % kElements];
      results[i] = pass == 0 ? sum : swiglu(results[i], sum);
    }
  }

#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const int element = i * blockDim.x + threadIdx.x;
    const int token = element / kTileRows, column = tile.first_column + element % kTileRows;
    if (token >= args.m || element % kTileRows >= tile.rows) continue;
    float value = results[i] + load_bias<T>(args, column);
    if (args.residual.data) value += to_float(*args.residual.at<T>(token, column));
    if (args.fp32_out) {
      *args.out.at<float>(token, column) = value;
    } else {
      *args.out.at<T>(token, column) = from_float<T>(value);
    }
  }
}

}  // namespace

bool gemm_cuda_serves(const Gpu& gpu, int64_t m) {
  return gpu.runs_hopper_kernels() || m <= kMaxTokens;
}

void gemm_cuda(const GemmArgs& args, const Stream& stream) {
  if constexpr (kHasHopperKernels) {
    if (stream.gpu.runs_hopper_kernels()) return gemm_sm90(args, stream);
  }
  const LaunchShape shape{count_weight_tiles(args, kTileRows), kWarps * kWarpSize};
  dispatch_half(args.dtype, [&](auto type) {
    using T = decltype(type);
    if (args.m <= 8) return launch<gemm_decode<T, 1>>(shape, stream, args);
    if (args.m <= 32) return launch<gemm_decode<T, 4>>(shape, stream, args);
    launch<gemm_decode<T, kMaxTokens / 8>>(shape, stream, args);
  });
}

}  // namespace qk
