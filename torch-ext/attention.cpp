#include "attention/attention.h"

#include <cmath>

#include "views.h"

namespace qk::binding {
namespace {

// The kernels count a sequence's tokens, and all queries, in 32 bits, and a grid's heads in 16.
constexpr int64_t kMaxCount = int64_t(1) << 30;
constexpr int64_t kMaxHeads = 1 << 14;
constexpr int64_t kMaxSequences = 1 << 23;

// The engine's pool is several allocations, whose pages it numbers by their distance from the
// caches' first. It passes how far they reach, and its pages may be as small as an octet.
using Reach = std::optional<int64_t>;

// Turns tensors into what the kernels address, and keeps alive any copies that this takes.
class Arguments {
 public:
  Arguments(const Tensor& out, const Tensor& q, const Tensor& k_cache, const Tensor& v_cache,
            bool has_page_per_row)
      : q_(q), k_cache_(k_cache), v_cache_(v_cache) {
    check_dims({"q", q}, 3, 3, "[tokens, heads, head_dim]");
    const DType dtype = float_dtype({"q", q});
    check_dims({"k_cache", k_cache}, 4, 4, "[pages, kv_heads, page_size, head_dim]");
    const int64_t tokens = q.size(0), heads = q.size(1), head_dim = q.size(2);
    const int64_t kv_heads = k_cache.size(1), page_size = k_cache.size(2);
    for (const Named& cache : {Named{"k_cache", k_cache}, Named{"v_cache", v_cache}}) {
      check_like(cache, {"q", q});
      check_shape(cache,
                  {has_page_per_row ? tokens : k_cache.size(0), kv_heads, page_size, head_dim});
    }
    if (kv_heads == 0 || heads == 0 || heads % kv_heads != 0) {
      refuse("q must have a multiple of k_cache's ", kv_heads, " heads, got ", heads);
    }
    if (page_size == 0) {
      refuse("k_cache must have at least one slot, got shape ", describe(k_cache.sizes()));
    }
    check_at_most("a page's size", page_size, kMaxCount);
    check_at_most("tokens times heads", tokens * heads, kMaxCount);
    check_at_most("the number of heads", heads, kMaxHeads);
    check_at_most("head_dim", head_dim, kMaxHeads);
    check_like({"out", out}, {"q", q});
    check_shape({"out", out}, q.sizes());
    check_no_self_overlap({"out", out});
    shape = {dtype, int(tokens), int(heads), int(kv_heads), int(head_dim)};
  }

  Indices indices(const char* name, Tensor tensor, Sizes sizes) {
    check_same_device({name, tensor}, {"q", q_});
    check_shape({name, tensor}, sizes);
    const Tensor given = tensor;
    const Indices indices = indices_to_read(name, tensor);
    if (tensor.data_ptr() != given.data_ptr()) copies_.push_back(tensor);
    return indices;
  }

  Heads to_read(const Tensor& tensor) {
    const Sizes sizes = tensor.sizes(), strides = tensor.strides();
    const auto stride = [&](size_t d) {
      return d + 1 < sizes.size() && sizes[d] > 1 ? strides[d] : 0;
    };
    const Heads heads{tensor.data_ptr(), stride(0), stride(1), stride(2)};
    const int64_t all_strides = heads.outer_stride | heads.head_stride | heads.slot_stride;
    const bool is_aligned =
        is_vector_aligned(heads.data) && all_strides * tensor.element_size() % kVectorBytes == 0;
    const bool needs_alignment = tensor.is_cuda() && shape.suits_tensor_cores();
    if ((sizes.back() == 1 || strides.back() == 1) && (is_aligned || !needs_alignment))
      return heads;
    Tensor copy = allocate(tensor, sizes);
    torch::stable::copy_(copy, tensor);
    copies_.push_back(copy);
    return to_read(copy);
  }

  // `finish` brings back what was written to a copy.
  Heads to_write(const Tensor& tensor) {
    const Heads heads = to_read(tensor);
    if (heads.data != tensor.data_ptr()) written_.emplace_back(tensor, copies_.back());
    return heads;
  }

  Cache cache(bool is_written, Reach first_page, Reach end_page) {
    const auto heads_of = [&](const Tensor& tensor) {
      Heads heads = is_written ? to_write(tensor) : to_read(tensor);
      if (first_page) heads.outer_stride = tensor.stride(0);
      return heads;
    };
    return {heads_of(k_cache_), heads_of(v_cache_), first_page.value_or(0),
            end_page.value_or(k_cache_.size(0)), int(k_cache_.size(2))};
  }

  void finish() {
    for (auto& [target, copy] : written_) torch::stable::copy_(target, copy);
  }

  AttentionShape shape;

 private:
  const Tensor &q_, &k_cache_, &v_cache_;
  std::vector<Tensor> copies_;
  std::vector<std::pair<Tensor, Tensor>> written_;
};

void qk_norm_rope(Tensor out, const Tensor& q, const Tensor& k, const Tensor& v,
                  const MaybeTensor& q_weight, const MaybeTensor& k_weight, const Tensor& cos,
                  const Tensor& sin, Tensor k_cache, Tensor v_cache, const Tensor& slots,
                  double eps, const MaybeTensor& pages, Reach first_page, Reach end_page) {
  Arguments arguments(out, q, k_cache, v_cache, /*has_page_per_row=*/!pages);
  const AttentionShape& shape = arguments.shape;
  if (shape.head_dim % 2 != 0) refuse("q must have an even head_dim, got ", shape.head_dim);
  if (q_weight.has_value() != k_weight.has_value()) {
    refuse("q_weight and k_weight must both be tensors or both be None, got one of each");
  }
  const auto check_input = [&](Named input, Named like, Sizes sizes) {
    check_like(input, like);
    check_shape(input, sizes);
    check_disjoint({"k_cache", k_cache}, input);
    check_disjoint({"v_cache", v_cache}, input);
  };
  AppendArgs args{shape, float(eps), check_like_or_fp32({"cos", cos}, {"q", q})};
  check_input({"q", q}, {"q", q}, q.sizes());
  check_input({"k", k}, {"q", q}, {shape.tokens, shape.kv_heads, shape.head_dim});
  check_input({"v", v}, {"q", q}, k.sizes());
  if (q_weight) check_input({"q_weight", *q_weight}, {"q", q}, {shape.head_dim});
  if (k_weight) check_input({"k_weight", *k_weight}, {"q", q}, {shape.head_dim});
  check_input({"cos", cos}, {"cos", cos}, {shape.tokens, shape.head_dim});
  check_input({"sin", sin}, {"cos", cos}, cos.sizes());
  check_no_self_overlap({"k_cache", k_cache});
  check_no_self_overlap({"v_cache", v_cache});
  check_disjoint({"k_cache", k_cache}, {"v_cache", v_cache});
  check_eps(eps);
  args.slots = arguments.indices("slots", slots, {shape.tokens});
  if (pages) args.pages = arguments.indices("pages", *pages, {shape.tokens});
  if (q.numel() == 0) return;

  args.out = arguments.to_write(out);
  args.q = arguments.to_read(q), args.k = arguments.to_read(k), args.v = arguments.to_read(v);
  args.cos = arguments.to_read(cos), args.sin = arguments.to_read(sin);
  if (q_weight) args.q_weight = arguments.to_read(*q_weight).data;
  if (k_weight) args.k_weight = arguments.to_read(*k_weight).data;
  args.cache = arguments.cache(/*is_written=*/true, first_page, end_page);
  if (q.is_cuda()) {
    on_gpu(q, [&](const auto& stream) { append_cuda(args, stream); });
  } else {
    on_cpu(shape.tokens, int64_t(args.count_heads()) * shape.head_dim,
           [&](int64_t first, int64_t end) { append_cpu(args, first, end); });
  }
  arguments.finish();
}

int capacity_of(const Tensor& page_table, int64_t page_size, int multiple) {
  if (page_size % multiple != 0) {
    refuse("k_cache must have pages of a multiple of ", multiple, " tokens, got ", page_size);
  }
  // No sequence can be longer anyway.
  return int(std::min(page_table.size(1) * page_size, kMaxCount));
}

void attention(Tensor out, const Tensor& q, const Tensor& k_cache, const Tensor& v_cache,
               const Tensor& ends, const MaybeTensor& starts, const MaybeTensor& page_table,
               const MaybeTensor& query_starts, std::optional<double> scale, Reach first_page,
               Reach end_page) {
  constexpr int kPageMultiple = 16;
  Arguments arguments(out, q, k_cache, v_cache, !page_table && !query_starts);
  AttentionArgs args{arguments.shape};
  if (scale && !std::isfinite(float(*scale))) refuse("scale must be finite, got ", *scale);
  args.scale = float(scale.value_or(1 / std::sqrt(double(args.shape.head_dim))));

  Batch& batch = args.batch;
  const int64_t size = !query_starts ? q.size(0) : page_table ? ends.numel() : k_cache.size(0);
  check_at_most("the number of sequences", size, kMaxSequences);
  batch.size = int(size), batch.rows = args.shape.tokens, batch.capacity = int(k_cache.size(2));
  batch.page_size = Divisor(batch.capacity);
  batch.ends = arguments.indices("ends", ends, {size});
  if (starts) batch.starts = arguments.indices("starts", *starts, {size});
  if (query_starts) {
    batch.query_starts = arguments.indices("query_starts", *query_starts, {size + 1});
  }
  if (page_table) {
    if (starts) refuse("starts must be None with a page_table, got a tensor");
    check_dims({"page_table", *page_table}, 2, 2, "[sequences, pages]");
    batch.page_table = arguments.indices("page_table", *page_table, {size, page_table->size(1)});
    batch.capacity = capacity_of(*page_table, k_cache.size(2), first_page ? kOctet : kPageMultiple);
  }
  if (q.numel() == 0) return;
  if (size == 0 || k_cache.size(0) == 0 || batch.capacity == 0) {
    torch::stable::fill_(out, NAN);
    return;
  }

  args.out = arguments.to_write(out), args.q = arguments.to_read(q);
  args.cache = arguments.cache(/*is_written=*/false, first_page, end_page);
  if (q.is_cuda()) {
    on_gpu(q, [&](const auto& stream) {
      // A recording is one step of the engine, which changes its batch only after the last layer.
      args.has_settled_past = stream.recording != nullptr;
      const Tensor scratch = allocate_scratch(q, attention_scratch_bytes(args, stream.gpu));
      attention_cuda(args, scratch.data_ptr(), stream);
    });
  } else {
    attention_cpu(args, on_cpu);
  }
  arguments.finish();
}

}  // namespace

Operations attention_operations() {
  return {
      {"qk_norm_rope(Tensor(a!) out, Tensor q, Tensor k, Tensor v, Tensor? q_weight, "
       "Tensor? k_weight, Tensor cos, Tensor sin, Tensor(b!) k_cache, Tensor(c!) v_cache, "
       "Tensor slots, float eps, Tensor? pages, int? first_page, int? end_page) -> ()",
       TORCH_BOX(&qk_norm_rope)},
      {"attention(Tensor(a!) out, Tensor q, Tensor k_cache, Tensor v_cache, Tensor ends, "
       "Tensor? starts, Tensor? page_table, Tensor? query_starts, float? scale, int? first_page, "
       "int? end_page) -> ()",
       TORCH_BOX(&attention)},
  };
}

}  // namespace qk::binding
