#include "experts/experts.h"

#include "experts/route.h"
#include "matrices.h"

namespace qk::binding {
namespace {

void check_result(Named result, ScalarType type, Named like, int64_t width) {
  check_same_device(result, like);
  check_shape(result, with_width(like.tensor, width));
  check_disjoint(result, like);
  if (result.tensor.scalar_type() != type || !result.tensor.is_contiguous()) {
    refuse(result.name, " must be a contiguous tensor of ", torch::headeronly::toString(type));
  }
}

void route(Tensor ids, Tensor weights, Tensor logits, bool normalize) {
  check_dims({"logits", logits}, 1, INT64_MAX, "[..., experts]");
  check_dims({"ids", ids}, 1, INT64_MAX, "[..., top_k]");
  const int64_t count = logits.sizes().back(), top_k = ids.sizes().back();
  check_at_most("the number of experts", count, experts::kMostExperts);
  if (top_k < 1 || top_k > count) refuse("top_k must be from 1 to ", count, ", got ", top_k);
  check_result({"ids", ids}, ScalarType::Long, {"logits", logits}, top_k);
  check_result({"weights", weights}, ScalarType::Float, {"logits", logits}, top_k);
  experts::RouteArgs args{float_dtype({"logits", logits}), normalize, int(count), int(top_k)};
  if (logits.numel() == 0) return;
  args.logits = matrix_to_read(logits);
  args.ids = static_cast<int64_t*>(ids.data_ptr());
  args.weights = static_cast<float*>(weights.data_ptr());
  if (logits.is_cuda()) {
    on_gpu(logits, [&](const auto& stream) { experts::route_cuda(args, stream); });
  } else {
    on_cpu(args.logits.rows, count * top_k,
           [&](int64_t first, int64_t end) { experts::route_cpu(args, first, end); });
  }
}

experts::Args check(const Tensor& out, const Tensor& x, const Weight& gate_up, const Weight& down,
                    const Tensor& ids, const Tensor& weights, const MaybeTensor& residual) {
  check_dims({"x", x}, 2, 2, "[tokens, H]");
  check_dims(gate_up.named(), 3, 3, "[experts, 2 I, H]");
  check_dims(down.named(), 3, 3, "[experts, H, I]");
  check_dims({"ids", ids}, 2, 2, "[tokens, top_k]");
  const DType dtype = float_dtype({"x", x});
  const int64_t tokens = x.size(0), hidden = x.size(1), top_k = ids.size(1);
  const int64_t count = gate_up.named().tensor.size(0), width = gate_up.rows() / 2;
  gate_up.check({count, 2 * width, hidden}, {"x", x}, {"out", out});
  down.check({count, hidden, width}, {"x", x}, {"out", out});
  if (std::min({count, width, top_k}) == 0) {
    refuse("experts, I and top_k must be at least 1, got ", count, ", ", width, " and ", top_k);
  }
  check_at_most("the number of experts", count, experts::kMostExperts);
  check_at_most("tokens x top_k", tokens * top_k, kMaxExtent / 2);
  check_at_most("H", hidden, 1 << 25);
  check_same_device({"ids", ids}, {"x", x});
  check_shape({"ids", ids}, {tokens, top_k});
  check_same_device({"weights", weights}, {"x", x});
  check_shape({"weights", weights}, {tokens, top_k});
  float_dtype({"weights", weights});
  check_result({"out", out}, x.scalar_type(), {"x", x}, hidden);
  check_residual(residual, {"x", x}, out);
  experts::Args args{};
  args.tokens = int(tokens), args.top_k = int(top_k);
  args.gate_up.dtype = args.down.dtype = dtype;
  args.gate_up.groups.experts = args.down.groups.experts = int(count);
  args.gate_up.gated = true;
  args.gate_up.n = int(width), args.gate_up.k = gate_up.padded(hidden);
  args.down.n = int(hidden), args.down.k = down.padded(width);
  return args;
}

// The gate's rows come first in each expert, and then the up projection's.
void split_gate_and_up(GemmArgs& args, int64_t element_bytes) {
  Matrix &gate = args.b[0], &up = args.b[1];
  const int64_t row_bytes = gate.stride * (args.format == WeightFormat::kPlain ? element_bytes : 1);
  gate.rows = args.n;
  up = {static_cast<char*>(gate.data) + args.n * row_bytes, gate.rows, gate.stride};
  args.scales[1] = {args.scales[0].words, args.scales[0].stride, args.n};
}

bool run_experts(Tensor out, Tensor x, const Tensor& gate_up_values, const Tensor& down_values,
                 Tensor ids, Tensor weights, MaybeTensor residual,
                 const MaybeTensor& gate_up_scales, int64_t gate_up_block,
                 const MaybeTensor& down_scales, int64_t down_block) {
  Weight gate_up("gate_up", gate_up_values, gate_up_scales, gate_up_block);
  Weight down("down", down_values, down_scales, down_block);
  experts::Args args = check(out, x, gate_up, down, ids, weights, residual);
  args.ids = indices_to_read("ids", ids);
  if (out.numel() == 0) return true;
  if (x.is_cuda() && args.down.dtype == DType::kF32) return false;
  args.x = operand(x, args.gate_up.k);
  gate_up.place(args.gate_up, 0);
  split_gate_and_up(args.gate_up, x.element_size());
  down.place(args.down, 0);
  if (weights.scalar_type() != ScalarType::Float) {
    weights = torch::stable::to(weights, ScalarType::Float);
  }
  args.weights = matrix_to_read(weights);
  args.out = *matrix_in_place(out);
  if (residual) args.residual = matrix_to_read(*residual);
  args.has_whole_vectors = is_vector_aligned(args.out.data) &&
                           is_vector_aligned(args.residual.data) &&
                           (args.out.stride | args.residual.stride) % kGemmAlignment == 0;
  Tensor scratch = allocate_scratch(x, args.lay_out(nullptr));
  args.lay_out(scratch.data_ptr());
  // The second product reads columns that the first does not write.
  if (args.down.k != args.gate_up.n) torch::stable::fill_(scratch, 0);
  if (x.is_cuda()) {
    on_gpu(x, [&](const auto& stream) { experts::run_cuda(args, stream); });
  } else {
    experts::run_cpu(args, on_cpu);
  }
  return true;
}

}  // namespace

Operations experts_operations() {
  return {
      {"route(Tensor(a!) out_ids, Tensor(b!) out_weights, Tensor logits, bool normalize) -> ()",
       TORCH_BOX(&route)},
      {"experts(Tensor(a!) out, Tensor x, Tensor gate_up, Tensor down, Tensor ids, Tensor weights, "
       "Tensor? residual, Tensor? gate_up_scales, int gate_up_block, Tensor? down_scales, "
       "int down_block) -> bool",
       TORCH_BOX(&run_experts)},
  };
}

}  // namespace qk::binding
