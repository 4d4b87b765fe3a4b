#include "gemm/gemm.h"

#include "gemm/cpu/gemm.h"
#include "views.h"

namespace qk::binding {
namespace {

// Leaves room for a last tile to reach past the end within the copy engine's 32-bit coordinates.
constexpr int64_t kMaxExtent = (int64_t(1) << 31) - 4096;

// Nothing unless the rows are dense and evenly spaced.
std::optional<Matrix> matrix_in_place(const Tensor& tensor) {
  const std::optional<Rows> rows = rows_in_place(tensor);
  if (!rows || rows->dims > 1) return std::nullopt;
  const int64_t width = tensor.sizes().back();
  return Matrix{rows->data, rows->sizes[0], rows->sizes[0] > 1 ? rows->strides[0] : width};
}

// Where a tensor is no matrix, first replaces it by a copy.
Matrix matrix_to_read(Tensor& tensor) {
  if (!matrix_in_place(tensor)) tensor = torch::stable::contiguous(tensor);
  return *matrix_in_place(tensor);
}

// Where the kernels cannot address an operand, first replaces it by a copy padded to k columns.
Matrix operand(Tensor& tensor, int64_t k) {
  if (!tensor.is_cuda())
    return tensor.numel() ? matrix_to_read(tensor) : Matrix{nullptr, count_rows(tensor)};
  const int64_t width = tensor.sizes().back();
  const std::optional<Matrix> matrix = matrix_in_place(tensor);
  if (matrix && width == k && is_vector_aligned(matrix->data) && matrix->stride >= k &&
      matrix->stride % kGemmAlignment == 0) {
    return *matrix;
  }
  std::vector<int64_t> sizes = tensor.sizes().vec();
  sizes.back() = k;
  Tensor padded = allocate(tensor, sizes);
  if (width != k) torch::stable::fill_(padded, 0);
  Tensor inside = torch::stable::narrow(padded, -1, 0, width);
  torch::stable::copy_(inside, tensor);
  tensor = padded;
  return *matrix_in_place(tensor);
}

GemmArgs check(const Tensor& out, const Tensor& a, std::initializer_list<Named> weights, bool gated,
               const MaybeTensor& bias, const MaybeTensor& residual) {
  check_dims({"a", a}, 1, INT64_MAX, "[..., K]");
  GemmArgs args{};
  args.dtype = float_dtype({"a", a});
  args.gated = gated;
  std::vector<int64_t> shape = a.sizes().vec();
  const int64_t m = count_rows(a), k = shape.back();
  int64_t n = 0;
  for (const Named& weight : weights) {
    check_dims(weight, 2, 2, "[N, K]");
    check_like(weight, {"a", a});
    check_shape(weight, {(gated ? *weights.begin() : weight).tensor.size(0), k});
    check_disjoint({"out", out}, weight);
    n = (gated ? 0 : n) + weight.tensor.size(0);
  }
  check_at_most("the number of rows of a", m, kMaxExtent);
  check_at_most("N", n, kMaxExtent);
  check_at_most("K", k, kMaxExtent);
  args.m = int(m), args.n = int(n);
  args.k = int(a.is_cuda() ? round_up(std::max<int64_t>(k, 1), kGemmAlignment) : k);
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

bool run(Tensor& out, Tensor a, std::initializer_list<Named> weights, bool gated, MaybeTensor bias,
         MaybeTensor residual) {
  GemmArgs args = check(out, a, weights, gated, bias, residual);
  if (args.m == 0 || args.n == 0) return true;
  const auto run_with = [&](const auto& kernel) {
    args.a = operand(a, args.k);
    MaybeTensor b[kMaxWeights];
    int count = 0;
    for (const Named& weight : weights) {
      if (weight.tensor.size(0) == 0) continue;
      b[count] = weight.tensor;
      args.b[count] = operand(*b[count], args.k);
      ++count;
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
    served = gemm_cuda_serves(stream.gpu, args.m);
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
  };
}

}  // namespace qk::binding
