// out = residual + a b^T + bias, or out = silu(a gate^T) * (a up^T), for fp16 or bf16 operands.
// A row of `a` is called a token, to tell it from a row of the weights.
#pragma once

#include "common/gpu.h"
#include "gemm/formats.h"
#include "gemm/groups.h"

namespace qk {

// Operands' rows start on 16-byte boundaries and do not overlap, and K is a multiple of this.
constexpr int kGemmAlignment = 8;
constexpr int kMaxWeights = 3;

struct Matrix {
  void* data = nullptr;
  int64_t rows = 0;
  int64_t stride = 0;  // between rows, in elements. Those of a packed weight are bytes.

  template <class T>
  QK_HOST_DEVICE T* at(int64_t row, int64_t column) const {
    return static_cast<T*>(data) + row * stride + column;
  }
};

// RMSNorm of the tokens on their way in, with the bits that `rmsnorm` gives.
struct TokenNorm {
  const void* weight = nullptr;  // none for no norm
  float eps = 0;
  Matrix out;  // optional: gets the normalised tokens
};

struct GemmArgs {
  DType dtype;
  bool fp32_out;
  bool fp32_bias;
  bool gated;  // b[0] is the gate and b[1] the up projection; there is no bias or residual
  int m, n, k;
  Matrix a;
  Matrix b[kMaxWeights];  // unless gated, their products lie side by side in `out`
  Matrix residual;        // optional
  Matrix out;             // overlaps none of the others
  const void* bias;       // optional
  TokenNorm norm;
  // Whether no kernel that may still be running writes the weights or the groups. They may then be
  // read before the wait.
  bool has_settled_weights;

  WeightFormat format;  // of all of `b`
  int block_shift;      // 2^block_shift columns of a packed weight share a word of `scales`
  Scales scales[kMaxWeights];
  Groups groups;  // with these, `b` and `scales` are the first expert's, and there is no bias

  QK_HOST_DEVICE Matrix weight_of(int expert, int index) const {
    const Matrix& first = b[index];
    return {static_cast<char*>(first.data) + expert * groups.weight_bytes, first.rows,
            first.stride};
  }

  QK_HOST_DEVICE Scales scales_of(int expert, int index) const {
    const Scales& first = scales[index];
    return {first.words + expert * groups.scale_words, first.stride, first.first_row};
  }

  int64_t weight_row_bytes() const {
    return b[0].stride * (format == WeightFormat::kPlain ? 2 : 1);
  }

  // How many of `b` have columns of their own in `out`. Unused ones have no rows.
  QK_HOST_DEVICE int projections() const { return gated ? 1 : kMaxWeights; }
};

inline int count_weight_tiles(const GemmArgs& args, int tile_rows) {
  int tiles = 0;
  for (int p = 0; p < args.projections(); ++p) tiles += int(ceil_div(args.b[p].rows, tile_rows));
  return tiles;
}

// Whether one of our kernels serves this product, and its norm if it has one, on this GPU.
bool gemm_cuda_serves(const GemmArgs& args, const Gpu& gpu);

// A grouped product lets the next kernel start only once it has waited for the one before.
void gemm_cuda(const GemmArgs& args, const Stream& stream);

}  // namespace qk
