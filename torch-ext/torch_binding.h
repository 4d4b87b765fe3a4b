// The operations as torch sees them. Each checks its arguments before it launches anything.
//
// Those that return bool have no kernel for some devices, dtypes or sizes. They then return false
// after the checks, with nothing written, and the Python caller computes the result in torch.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>

namespace qk::binding {

using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;

void rmsnorm(Tensor out, const Tensor& x, const Tensor& weight, double eps);

Tensor rmsnorm_new(const Tensor& x, const Tensor& weight, double eps);

std::tuple<Tensor, Tensor> add_rmsnorm(const Tensor& x, const Tensor& residual,
                                       const Tensor& weight, double eps);

bool gemm(Tensor out, const Tensor& a, const Tensor& b, const MaybeTensor& bias,
          const MaybeTensor& residual);

bool gemm_qkv(Tensor out, const Tensor& a, const Tensor& q_weight, const Tensor& k_weight,
              const Tensor& v_weight, const MaybeTensor& bias);

bool gemm_swiglu(Tensor out, const Tensor& a, const Tensor& gate_weight, const Tensor& up_weight);

// Each parameter comes as a tensor with a value for each row, or else as a number.
std::tuple<Tensor, Tensor> sample(const Tensor& scores, bool from_probs, bool with_logprobs,
                                  const Tensor& seeds, const MaybeTensor& offsets, int64_t offset,
                                  const MaybeTensor& temperatures, double temperature,
                                  const MaybeTensor& top_ks, int64_t top_k,
                                  const MaybeTensor& top_ps, double top_p,
                                  const MaybeTensor& min_ps, double min_p);

bool qk_norm_rope(Tensor out, const Tensor& q, const Tensor& k, const Tensor& v,
                  const Tensor& q_weight, const Tensor& k_weight, const Tensor& cos,
                  const Tensor& sin, Tensor k_cache, Tensor v_cache, const Tensor& slots,
                  double eps);

bool decode_attention(Tensor out, const Tensor& q, const Tensor& k_cache, const Tensor& v_cache,
                      const Tensor& ends, const MaybeTensor& starts, std::optional<double> scale);

}  // namespace qk::binding
