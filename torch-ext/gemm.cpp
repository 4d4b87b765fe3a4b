#include "gemm/gemm.h"

#include "gemm/cpu/gemm.h"
#include "matrices.h"

namespace qk::binding {
namespace {

// Those of one launch have one format.
using Weights = std::vector<Weight>;

GemmArgs check(const Tensor& out, const Tensor& a, const Weights& weights, bool gated,
               const MaybeTensor& bias, const MaybeTensor& residual) {
  check_dims({"a", a}, 1, INT64_MAX, "[..., K]");
  GemmArgs args{};
  args.dtype = float_dtype({"a", a});
  args.gated = gated;
  std::vector<int64_t> shape = a.sizes().vec();
  const int64_t m = count_rows(a), k = shape.back();
  int64_t n = 0;
  for (const Weight& weight : weights) {
    check_dims(weight.named(), 2, 2, "[N, K]");
    weight.check({(gated ? weights[0] : weight).rows(), k}, {"a", a}, {"out", out});
    n = (gated ? 0 : n) + weight.rows();
  }
  check_at_most("the number of rows of a", m, kMaxExtent);
  check_at_most("N", n, kMaxExtent);
  args.m = int(m), args.n = int(n), args.k = weights[0].padded(k);
  args.format = weights[0].format();
  shape.back() = n;
  if (gated) check_like({"out", out}, {"a", a});
  args.fp32_out = check_like_or_fp32({"out", out}, {"a", a});
  check_shape({"out", out}, shape);
  check_no_self_overlap({"out", out});
  check_disjoint({"out", out}, {"a", a});
  if (bias) {
    args.fp32_bias = check_like_or_fp32({"bias", *bias}, {"a", a});
    check_shape({"bias", *bias}, {n});
    check_disjoint({"out", out}, {"bias", *bias});
  }
  if (residual) {
    check_like({"residual", *residual}, {"a", a});
    check_shape({"residual", *residual}, shape);
    check_disjoint({"out", out}, {"residual", *residual});
  }
  return args;
}

bool run(Tensor& out, Tensor a, Weights weights, bool gated, MaybeTensor bias,
         MaybeTensor residual) {
  GemmArgs args = check(out, a, weights, gated, bias, residual);
  if (args.m == 0 || args.n == 0) return true;
  const auto run_with = [&](const auto& kernel) {
    args.a = operand(a, args.k);
    int count = 0;
    for (Weight& weight : weights) {
      if (weight.rows() > 0) weight.place(args, count++);
    }
    if (bias) args.bias = rows_to_read(*bias).data;
    if (residual) args.residual = matrix_to_read(*residual);
    const std::optional<Matrix> in_place = matrix_in_place(out);
    const Tensor target = in_place ? out : allocate(out, out.sizes());
    args.out = in_place ? *in_place : *matrix_in_place(target);
    kernel();
    if (!in_place) torch::stable::copy_(out, target);
  };
  if (!a.is_cuda()) {
    run_with([&] { gemm_cpu(args, on_cpu); });
    return true;
  }
  if (args.dtype == DType::kF32) return false;
  bool served = false;
  on_gpu(a, [&](const auto& stream) {
    served = gemm_cuda_serves(args, stream.gpu);
    if (served) run_with([&] { gemm_cuda(args, stream); });
  });
  return served;
}

bool gemm(Tensor out, const Tensor& a, const Tensor& b, const MaybeTensor& bias,
          const MaybeTensor& residual) {
  return run(out, a, {{"b", b}}, false, bias, residual);
}

bool gemm_qkv(Tensor out, const Tensor& a, const Tensor& q_weight, const Tensor& k_weight,
              const Tensor& v_weight, const MaybeTensor& bias) {
  return run(out, a, {{"q_weight", q_weight}, {"k_weight", k_weight}, {"v_weight", v_weight}},
             false, bias, std::nullopt);
}

bool gemm_swiglu(Tensor out, const Tensor& a, const Tensor& gate_weight, const Tensor& up_weight) {
  return run(out, a, {{"gate_weight", gate_weight}, {"up_weight", up_weight}}, true, std::nullopt,
             std::nullopt);
}

// Any of those three, on packed weights.
bool gemm_packed(Tensor out, const Tensor& a, std::vector<Tensor> codes, std::vector<Tensor> scales,
                 int64_t block, bool gated, const MaybeTensor& bias, const MaybeTensor& residual) {
  const size_t count = codes.size();
  if (count != scales.size() || count < 1 || count > kMaxWeights ||
      (gated && (count != 2 || bias || residual))) {
    refuse("codes and scales must be of one to three weights, or of two alone if gated");
  }
  Weights weights;
  for (size_t i = 0; i < count; ++i) {
    weights.emplace_back("a packed weight", codes[i], scales[i], block);
    if (weights[i].format() != weights[0].format()) refuse("codes must have one format");
  }
  return run(out, a, std::move(weights), gated, bias, residual);
}

}  // namespace

Operations gemm_operations() {
  return {
      {"gemm(Tensor(a!) out, Tensor a, Tensor b, Tensor? bias, Tensor? residual) -> bool",
       TORCH_BOX(&gemm)},
      {"gemm_qkv(Tensor(a!) out, Tensor a, Tensor q_weight, Tensor k_weight, Tensor v_weight, "
       "Tensor? bias) -> bool",
       TORCH_BOX(&gemm_qkv)},
      {"gemm_swiglu(Tensor(a!) out, Tensor a, Tensor gate_weight, Tensor up_weight) -> bool",
       TORCH_BOX(&gemm_swiglu)},
      {"gemm_packed(Tensor(a!) out, Tensor a, Tensor[] codes, Tensor[] scales, int block, "
       "bool gated, Tensor? bias, Tensor? residual) -> bool",
       TORCH_BOX(&gemm_packed)},
  };
}

}  // namespace qk::binding
