#include "rmsnorm/rmsnorm.h"

#include "views.h"

namespace qk::binding {
namespace {

RmsNormArgs check(const Tensor& x, const Tensor& weight, double eps) {
  check_dims({"x", x}, 1, INT64_MAX, "[..., width]");
  RmsNormArgs args{};
  args.dtype = float_dtype({"x", x});
  args.fp32_weight = check_like_or_fp32({"weight", weight}, {"x", x});
  args.rows = count_rows(x);
  args.width = x.sizes().back();
  check_shape({"weight", weight}, {args.width});
  check_eps(eps);
  args.eps = float(eps);
  return args;
}

void run(RmsNormArgs& args, Tensor& out, Tensor x, Tensor weight) {
  if (args.rows == 0 || args.width == 0) return;
  args.x = rows_to_read(x);
  args.weight = rows_to_read(weight).data;
  const std::optional<Rows> in_place = rows_in_place(out);
  const Tensor target = in_place ? out : allocate(out, out.sizes());
  args.out = in_place ? *in_place : *rows_in_place(target);
  if (x.is_cuda()) {
    on_gpu(x, [&](const auto& stream) { rmsnorm_cuda(args, stream); });
  } else {
    on_cpu(args.rows, args.width,
           [&](int64_t first, int64_t end) { rmsnorm_cpu(args, first, end); });
  }
  if (!in_place) torch::stable::copy_(out, target);
}

void rmsnorm(Tensor out, const Tensor& x, const Tensor& weight, double eps) {
  RmsNormArgs args = check(x, weight, eps);
  check_like({"out", out}, {"x", x});
  check_shape({"out", out}, x.sizes());
  check_no_self_overlap({"out", out});
  check_disjoint({"out", out}, {"weight", weight});
  if (!is_same_view(out, x)) check_disjoint({"out", out}, {"x unless it is x", x});
  run(args, out, x, weight);
}

Tensor rmsnorm_new(const Tensor& x, const Tensor& weight, double eps) {
  RmsNormArgs args = check(x, weight, eps);
  Tensor out = allocate(x, x.sizes());
  run(args, out, x, weight);
  return out;
}

std::tuple<Tensor, Tensor> add_rmsnorm(const Tensor& x, const Tensor& residual,
                                       const Tensor& weight, double eps) {
  RmsNormArgs args = check(x, weight, eps);
  check_like({"residual", residual}, {"x", x});
  check_shape({"residual", residual}, x.sizes());
  Tensor out = allocate(x, x.sizes()), summed = allocate(x, x.sizes()), addend = residual;
  if (x.numel() == 0) return {out, summed};
  args.residual = rows_to_read(addend);
  args.summed = *rows_in_place(summed);
  run(args, out, x, weight);
  return {out, summed};
}

}  // namespace

Operations rmsnorm_operations() {
  return {
      {"rmsnorm(Tensor(a!) out, Tensor input, Tensor weight, float eps) -> ()",
       TORCH_BOX(&rmsnorm)},
      {"rmsnorm_new(Tensor x, Tensor weight, float eps) -> Tensor", TORCH_BOX(&rmsnorm_new)},
      {"add_rmsnorm(Tensor x, Tensor residual, Tensor weight, float eps) -> (Tensor, Tensor)",
       TORCH_BOX(&add_rmsnorm)},
  };
}

}  // namespace qk::binding
