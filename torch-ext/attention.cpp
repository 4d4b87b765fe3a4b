#include "attention/attention.h"

#include <cmath>

#include "views.h"

namespace qk::binding {
namespace {

// The grids give batches times spans 31 bits, and heads 16.
constexpr int64_t kMaxSlots = int64_t(1) << 30;
constexpr int64_t kMaxHeads = 1 << 14;

AttentionShape check_heads(const Tensor& out, const Tensor& q, const Tensor& k_cache,
                           const Tensor& v_cache) {
  check_dims({"q", q}, 3, 3, "[batch, heads, head_dim]");
  const DType dtype = float_dtype({"q", q});
  check_dims({"k_cache", k_cache}, 4, 4, "[batch, kv_heads, capacity, head_dim]");
  const int64_t batch = q.size(0), heads = q.size(1), head_dim = q.size(2);
  const int64_t kv_heads = k_cache.size(1), capacity = k_cache.size(2);
  for (const Named& cache : {Named{"k_cache", k_cache}, Named{"v_cache", v_cache}}) {
    check_like(cache, {"q", q});
    check_shape(cache, {batch, kv_heads, capacity, head_dim});
  }
  if (kv_heads == 0 || heads == 0 || heads % kv_heads != 0) {
    refuse("q must have a multiple of k_cache's ", kv_heads, " heads, got ", heads);
  }
  if (capacity == 0)
    refuse("k_cache must have at least one slot, got shape ", describe(k_cache.sizes()));
  check_at_most("batch times capacity", batch * capacity, kMaxSlots);
  check_at_most("the number of heads", heads, kMaxHeads);
  check_like({"out", out}, {"q", q});
  check_shape({"out", out}, q.sizes());
  return {dtype, int(batch), int(heads), int(kv_heads), int(head_dim), int(capacity)};
}

void check_indices(Named indices, const Tensor& q) {
  if (!is_integer(real_dtype(indices))) {
    refuse(indices.name, " must have an integer dtype, got ", describe_dtype(indices.tensor));
  }
  check_same_device(indices, {"q", q});
  check_shape(indices, {q.size(0)});
}

const int64_t* indices_to_read(Tensor& indices) {
  if (indices.scalar_type() != ScalarType::Long)
    indices = torch::stable::to(indices, ScalarType::Long);
  return static_cast<const int64_t*>(rows_to_read(indices).data);
}

bool has_kernel(const AttentionShape& shape, const Tensor& q) {
  return q.is_cuda() && shape.dtype != DType::kF32 && shape.head_dim <= kMaxHeadDim &&
         shape.head_dim % kHeadDimStep == 0;
}

bool is_addressable(const Tensor& tensor) {
  const std::optional<Rows> rows = rows_in_place(tensor);
  return rows && rows->every_row_is_vector_aligned(int(tensor.element_size()));
}

// Where the kernels cannot address a tensor, first replaces it by a copy.
Heads heads_of(Tensor& tensor) {
  if (!is_addressable(tensor)) {
    Tensor copy = allocate(tensor, tensor.sizes());
    torch::stable::copy_(copy, tensor);
    tensor = copy;
  }
  const auto stride = [&](int64_t d) { return d + 1 < tensor.dim() ? tensor.stride(d) : 0; };
  return {tensor.data_ptr(), stride(0), stride(1), stride(2)};
}

bool qk_norm_rope(Tensor out, const Tensor& q, const Tensor& k, const Tensor& v,
                  const Tensor& q_weight, const Tensor& k_weight, const Tensor& cos,
                  const Tensor& sin, Tensor k_cache, Tensor v_cache, const Tensor& slots,
                  double eps) {
  const AttentionShape shape = check_heads(out, q, k_cache, v_cache);
  if (shape.head_dim % 2 != 0) refuse("q must have an even head_dim, got ", shape.head_dim);
  const auto check_input = [&](Named input, Sizes sizes) {
    check_like(input, {"q", q});
    check_shape(input, sizes);
    check_disjoint({"k_cache", k_cache}, input);
    check_disjoint({"v_cache", v_cache}, input);
  };
  check_input({"q", q}, q.sizes());
  check_input({"k", k}, {shape.batch, shape.kv_heads, shape.head_dim});
  check_input({"v", v}, k.sizes());
  check_input({"q_weight", q_weight}, {shape.head_dim});
  check_input({"k_weight", k_weight}, {shape.head_dim});
  check_input({"cos", cos}, {shape.batch, shape.head_dim});
  check_input({"sin", sin}, cos.sizes());
  check_no_self_overlap({"k_cache", k_cache});
  check_no_self_overlap({"v_cache", v_cache});
  check_disjoint({"k_cache", k_cache}, {"v_cache", v_cache});
  check_indices({"slots", slots}, q);
  check_eps(eps);
  if (q.numel() == 0) return true;
  if (!has_kernel(shape, q) || !is_addressable(out)) return false;

  Tensor held[] = {q, k, v, k_cache, v_cache, cos, sin, q_weight, k_weight, slots};
  const QkNormRopeArgs args{shape,
                            float(eps),
                            heads_of(out),
                            heads_of(held[0]),
                            heads_of(held[1]),
                            heads_of(held[2]),
                            heads_of(held[3]),
                            heads_of(held[4]),
                            heads_of(held[5]),
                            heads_of(held[6]),
                            heads_of(held[7]).data,
                            heads_of(held[8]).data,
                            indices_to_read(held[9])};
  on_gpu(q, [&](const auto& stream) { qk_norm_rope_cuda(args, stream); });
  if (!is_addressable(k_cache)) torch::stable::copy_(k_cache, held[3]);
  if (!is_addressable(v_cache)) torch::stable::copy_(v_cache, held[4]);
  return true;
}

bool decode_attention(Tensor out, const Tensor& q, const Tensor& k_cache, const Tensor& v_cache,
                      const Tensor& ends, const MaybeTensor& starts, std::optional<double> scale) {
  const AttentionShape shape = check_heads(out, q, k_cache, v_cache);
  check_indices({"ends", ends}, q);
  if (starts) check_indices({"starts", *starts}, q);
  if (scale && !std::isfinite(*scale)) refuse("scale must be finite, got ", *scale);
  if (q.numel() == 0) return true;
  if (!has_kernel(shape, q) || !is_addressable(out)) return false;

  on_gpu(q, [&](const auto& stream) {
    const Tensor scratch = allocate(q, {decode_attention_scratch_floats(shape)}, ScalarType::Float);
    Tensor held[] = {q, k_cache, v_cache, starts.value_or(ends), ends};
    decode_attention_cuda({shape, float(scale.value_or(1 / std::sqrt(double(shape.head_dim)))),
                           heads_of(out), heads_of(held[0]), heads_of(held[1]), heads_of(held[2]),
                           starts ? indices_to_read(held[3]) : nullptr, indices_to_read(held[4]),
                           static_cast<float*>(scratch.data_ptr())},
                          stream);
  });
  return true;
}

}  // namespace

Operations attention_operations() {
  return {
      {"qk_norm_rope(Tensor(a!) out, Tensor q, Tensor k, Tensor v, Tensor q_weight, Tensor "
       "k_weight, Tensor cos, Tensor sin, Tensor(b!) k_cache, Tensor(c!) v_cache, Tensor slots, "
       "float eps) -> bool",
       TORCH_BOX(&qk_norm_rope)},
      {"decode_attention(Tensor(a!) out, Tensor q, Tensor k_cache, Tensor v_cache, Tensor ends, "
       "Tensor? starts, float? scale) -> bool",
       TORCH_BOX(&decode_attention)},
  };
}

}  // namespace qk::binding
