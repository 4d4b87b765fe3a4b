#include "gemm/gemm.h"

#include "gemm/cpu/gemm.h"
#include "matrices.h"

namespace qk::binding {
namespace {

// Those of one launch, which have one format. Eager calls are too short for a std::vector.
struct Weights {
  Weight* first;
  size_t count;

  Weight* begin() const { return first; }
  Weight* end() const { return first + count; }
  Weight& operator[](size_t index) const { return first[index]; }
};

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
  args.format = weights[0].format(), args.block_shift = weights[0].block_shift();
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
  check_residual(residual, {"a", a}, out);
  return args;
}

bool run(GemmArgs args, Tensor& out, Tensor& a, const Weights& weights, MaybeTensor bias,
         MaybeTensor residual) {
  if (args.m == 0 || args.n == 0) return true;
  const auto run_with = [&](const auto& kernel) {
    args.a = operand(a, args.k);
    int count = 0;
    for (Weight& weight : weights) {
      if (weight.rows() > 0) weight.place(args, count++);
    }
    if (bias) args.bias = rows_to_read(*bias).data;
    if (residual) args.residual = matrix_to_read(*residual);
    if (const std::optional<Matrix> in_place = matrix_in_place(out)) {
      args.out = *in_place;
      return kernel();
    }
    const Tensor target = allocate(out, out.sizes());
    args.out = *matrix_in_place(target);
    kernel();
    torch::stable::copy_(out, target);
  };
  if (!a.is_cuda()) {
    run_with([&] { gemm_cpu(args, on_cpu); });
    return true;
  }
  if (args.dtype == DType::kF32) return false;
  bool served = false;
  on_gpu(a, [&](const auto& stream) {
    // A recording is one step of the engine, which writes no weights.
    args.has_settled_weights = stream.recording != nullptr;
    served = gemm_cuda_serves(args, stream.gpu);
    if (served) run_with([&] { gemm_cuda(args, stream); });
  });
  return served;
}

template <size_t kCount>
bool check_and_run(Tensor& out, Tensor& a, Weight (&&list)[kCount], bool gated,
                   const MaybeTensor& bias, const MaybeTensor& residual) {
  const Weights weights{list, kCount};
  return run(check(out, a, weights, gated, bias, residual), out, a, weights, bias, residual);
}

bool gemm(Tensor out, Tensor a, const Tensor& b, const MaybeTensor& bias,
          const MaybeTensor& residual) {
  return check_and_run<1>(out, a, {{"b", b}}, false, bias, residual);
}

// It allocates `out`, which takes Python longer. Where `gemm` returns false, it returns nothing.
MaybeTensor gemm_new(Tensor a, const Tensor& b, const MaybeTensor& bias) {
  check_dims({"a", a}, 1, INT64_MAX, "[..., K]");
  check_dims({"b", b}, 2, 2, "[N, K]");
  Tensor out = allocate(a, with_width(a, b.size(0)));
  if (!check_and_run<1>(out, a, {{"b", b}}, false, bias, std::nullopt)) return std::nullopt;
  return out;
}

bool gemm_qkv(Tensor out, Tensor a, const Tensor& q_weight, const Tensor& k_weight,
              const Tensor& v_weight, const MaybeTensor& bias) {
  return check_and_run<3>(out, a,
                          {{"q_weight", q_weight}, {"k_weight", k_weight}, {"v_weight", v_weight}},
                          false, bias, std::nullopt);
}

bool gemm_swiglu(Tensor out, Tensor a, const Tensor& gate_weight, const Tensor& up_weight) {
  return check_and_run<2>(out, a, {{"gate_weight", gate_weight}, {"up_weight", up_weight}}, true,
                          std::nullopt, std::nullopt);
}

// Without scales, the weights are plain.
std::vector<Weight> list_weights(const std::vector<Tensor>& values,
                                 const std::vector<Tensor>& scales, int64_t block, bool gated,
                                 bool has_terms) {
  const size_t count = values.size();
  if ((count != scales.size() && !scales.empty()) || count < 1 || count > kMaxWeights ||
      (gated && (count != 2 || has_terms))) {
    refuse("codes and scales must be of one to three weights, or of two alone if gated");
  }
  std::vector<Weight> list;
  for (size_t i = 0; i < count; ++i) {
    scales.empty() ? list.emplace_back("a weight", values[i])
                   : list.emplace_back("a packed weight", values[i], scales[i], block);
    if (list[i].format() != list[0].format()) refuse("codes must have one format");
  }
  return list;
}

// Any of those three, on packed weights.
bool gemm_packed(Tensor out, Tensor a, std::vector<Tensor> codes, std::vector<Tensor> scales,
                 int64_t block, bool gated, const MaybeTensor& bias, const MaybeTensor& residual) {
  std::vector<Weight> list = list_weights(codes, scales, block, gated, bias || residual);
  const Weights weights{list.data(), list.size()};
  return run(check(out, a, weights, gated, bias, residual), out, a, weights, bias, residual);
}

// The same after rmsnorm, in one launch. `normed` gets what rmsnorm would give.
bool gemm_normed(Tensor out, MaybeTensor normed, Tensor a, Tensor norm_weight, double eps,
                 std::vector<Tensor> values, std::vector<Tensor> scales, int64_t block, bool gated,
                 const MaybeTensor& bias) {
  std::vector<Weight> list = list_weights(values, scales, block, gated, bias.has_value());
  const Weights weights{list.data(), list.size()};
  GemmArgs args = check(out, a, weights, gated, bias, std::nullopt);
  check_like({"norm_weight", norm_weight}, {"a", a});
  check_shape({"norm_weight", norm_weight}, {a.sizes().back()});
  check_disjoint({"out", out}, {"norm_weight", norm_weight});
  check_eps(eps);
  if (normed) {
    check_like({"normed", *normed}, {"a", a});
    check_shape({"normed", *normed}, a.sizes());
    check_disjoint({"normed", *normed}, {"a", a});
    if (!normed->is_contiguous() || !is_vector_aligned(normed->data_ptr())) return false;
  }
  if (!a.is_cuda() || out.numel() == 0 || args.k != a.sizes().back()) return false;
  args.norm = {operand(norm_weight, args.k).data, float(eps),
               normed ? *matrix_in_place(*normed) : Matrix{}};
  return run(args, out, a, weights, bias, std::nullopt);
}

}  // namespace

Operations gemm_operations() {
  return {
      {"gemm(Tensor(a!) out, Tensor a, Tensor b, Tensor? bias, Tensor? residual) -> bool",
       TORCH_BOX(&gemm)},
      {"gemm_new(Tensor a, Tensor b, Tensor? bias) -> Tensor?", TORCH_BOX(&gemm_new)},
      {"gemm_qkv(Tensor(a!) out, Tensor a, Tensor q_weight, Tensor k_weight, Tensor v_weight, "
       "Tensor? bias) -> bool",
       TORCH_BOX(&gemm_qkv)},
      {"gemm_swiglu(Tensor(a!) out, Tensor a, Tensor gate_weight, Tensor up_weight) -> bool",
       TORCH_BOX(&gemm_swiglu)},
      {"gemm_packed(Tensor(a!) out, Tensor a, Tensor[] codes, Tensor[] scales, int block, "
       "bool gated, Tensor? bias, Tensor? residual) -> bool",
       TORCH_BOX(&gemm_packed)},
      {"gemm_normed(Tensor(a!) out, Tensor(b!)? normed, Tensor a, Tensor norm_weight, float eps, "
       "Tensor[] values, Tensor[] scales, int block, bool gated, Tensor? bias) -> bool",
       TORCH_BOX(&gemm_normed)},
  };
}

}  // namespace qk::binding
