#include "attention/attention.h"

#include <cmath>

#include "views.h"

namespace qk::binding {
namespace {

// The kernels count a sequence's tokens, and all queries, in 32 bits, and a grid's heads in 16.
constexpr int64_t kMaxCount = int64_t(1) << 30;
constexpr int64_t kMaxHeads = 1 << 14;
constexpr int64_t kMaxSequences = 1 << 23;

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

  Cache cache(bool is_written) {
    const auto heads_of = [&](const Tensor& cache) {
      return is_written ? to_write(cache) : to_read(cache);
    };
    return {heads_of(k_cache_), heads_of(v_cache_), 0, k_cache_.size(0), int(k_cache_.size(2))};
  }

  void check_input(Named input, Named like, Sizes sizes) const {
    check_like(input, like);
    check_shape(input, sizes);
    check_disjoint({"k_cache", k_cache_}, input);
    check_disjoint({"v_cache", v_cache_}, input);
  }

  // All but q, k, v, `out` and the cache.
  AppendArgs append(const MaybeTensor& q_weight, const MaybeTensor& k_weight, const Tensor& cos,
                    const Tensor& sin, const Tensor& slots, const MaybeTensor& pages, double eps) {
    if (shape.head_dim % 2 != 0) refuse("q must have an even head_dim, got ", shape.head_dim);
    if (q_weight.has_value() != k_weight.has_value()) {
      refuse("q_weight and k_weight must both be tensors or both be None, got one of each");
    }
    AppendArgs args{shape, float(eps), check_like_or_fp32({"cos", cos}, {"q", q_})};
    if (q_weight) check_input({"q_weight", *q_weight}, {"q", q_}, {shape.head_dim});
    if (k_weight) check_input({"k_weight", *k_weight}, {"q", q_}, {shape.head_dim});
    check_input({"cos", cos}, {"cos", cos}, {shape.tokens, shape.head_dim});
    check_input({"sin", sin}, {"cos", cos}, cos.sizes());
    check_no_self_overlap({"k_cache", k_cache_});
    check_no_self_overlap({"v_cache", v_cache_});
    check_disjoint({"k_cache", k_cache_}, {"v_cache", v_cache_});
    check_eps(eps);
    args.slots = indices("slots", slots, {shape.tokens});
    if (pages) args.pages = indices("pages", *pages, {shape.tokens});
    if (q_.numel() == 0) return args;
    args.cos = to_read(cos), args.sin = to_read(sin);
    if (q_weight) args.q_weight = to_read(*q_weight).data;
    if (k_weight) args.k_weight = to_read(*k_weight).data;
    return args;
  }

  // All but q, `out` and the cache.
  AttentionArgs attention(const Tensor& ends, const MaybeTensor& starts,
                          const MaybeTensor& page_table, const MaybeTensor& query_starts,
                          std::optional<double> scale, int page_multiple) {
    AttentionArgs args{shape};
    if (scale && !std::isfinite(float(*scale))) refuse("scale must be finite, got ", *scale);
    args.scale = float(scale.value_or(1 / std::sqrt(double(shape.head_dim))));
    Batch& batch = args.batch;
    const int64_t size = !query_starts ? shape.tokens
                         : page_table  ? ends.numel()
                                       : k_cache_.size(0);
    const int64_t page_size = k_cache_.size(2);
    check_at_most("the number of sequences", size, kMaxSequences);
    batch.size = int(size), batch.rows = shape.tokens, batch.capacity = int(page_size);
    batch.page_size = Divisor(batch.capacity);
    batch.ends = indices("ends", ends, {size});
    if (starts) batch.starts = indices("starts", *starts, {size});
    if (query_starts) batch.query_starts = indices("query_starts", *query_starts, {size + 1});
    if (!page_table) return args;
    if (starts) refuse("starts must be None with a page_table, got a tensor");
    check_dims({"page_table", *page_table}, 2, 2, "[sequences, pages]");
    batch.page_table = indices("page_table", *page_table, {size, page_table->size(1)});
    if (page_size % page_multiple != 0) {
      refuse("k_cache must have pages of a multiple of ", page_multiple, " tokens, got ",
             page_size);
    }
    // No sequence can be longer anyway.
    batch.capacity = int(std::min(page_table->size(1) * page_size, kMaxCount));
    return args;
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

void run(const AppendArgs& args, const Tensor& on) {
  if (on.is_cuda()) return on_gpu(on, [&](const auto& stream) { append_cuda(args, stream); });
  on_cpu(args.shape.tokens, int64_t(args.count_heads()) * args.shape.head_dim,
         [&](int64_t first, int64_t end) { append_cpu(args, first, end); });
}

void run(const AttentionArgs& args, const Tensor& on) {
  if (!on.is_cuda()) return attention_cpu(args, on_cpu);
  on_gpu(on, [&](const auto& stream) {
    const Tensor scratch = allocate_scratch(on, attention_scratch_bytes(args, stream.gpu));
    attention_cuda(args, scratch.data_ptr(), stream);
  });
}

void qk_norm_rope(Tensor out, const Tensor& q, const Tensor& k, const Tensor& v,
                  const MaybeTensor& q_weight, const MaybeTensor& k_weight, const Tensor& cos,
                  const Tensor& sin, Tensor k_cache, Tensor v_cache, const Tensor& slots,
                  double eps, const MaybeTensor& pages) {
  Arguments arguments(out, q, k_cache, v_cache, /*has_page_per_row=*/!pages);
  const AttentionShape& shape = arguments.shape;
  arguments.check_input({"q", q}, {"q", q}, q.sizes());
  arguments.check_input({"k", k}, {"q", q}, {shape.tokens, shape.kv_heads, shape.head_dim});
  arguments.check_input({"v", v}, {"q", q}, k.sizes());
  AppendArgs args = arguments.append(q_weight, k_weight, cos, sin, slots, pages, eps);
  if (q.numel() == 0) return;
  args.out = arguments.to_write(out);
  args.q = arguments.to_read(q), args.k = arguments.to_read(k), args.v = arguments.to_read(v);
  args.cache = arguments.cache(/*is_written=*/true);
  run(args, q);
  arguments.finish();
}

void attention(Tensor out, const Tensor& q, const Tensor& k_cache, const Tensor& v_cache,
               const Tensor& ends, const MaybeTensor& starts, const MaybeTensor& page_table,
               const MaybeTensor& query_starts, std::optional<double> scale) {
  constexpr int kPageMultiple = 16;
  Arguments arguments(out, q, k_cache, v_cache, !page_table && !query_starts);
  AttentionArgs args =
      arguments.attention(ends, starts, page_table, query_starts, scale, kPageMultiple);
  if (q.numel() == 0) return;
  if (args.batch.size == 0 || k_cache.size(0) == 0 || args.batch.capacity == 0) {
    torch::stable::fill_(out, NAN);
    return;
  }
  args.out = arguments.to_write(out), args.q = arguments.to_read(q);
  args.cache = arguments.cache(/*is_written=*/false);
  run(args, q);
  arguments.finish();
}

// Both of those, for the engine. `heads` holds q, k and v side by side, and `queries` is scratch.
// Its pool is several allocations, whose pages it numbers by their distance from the caches' first.
void append_and_attend(Tensor out, Tensor queries, const Tensor& heads, const MaybeTensor& q_weight,
                       const MaybeTensor& k_weight, double eps, double scale, const Tensor& cos,
                       const Tensor& sin, const Tensor& pages, const Tensor& slots, Tensor k_cache,
                       Tensor v_cache, const Tensor& ends, const Tensor& page_table,
                       const MaybeTensor& query_starts, int64_t first_page, int64_t end_page,
                       int64_t hidden_size) {
  Arguments arguments(out, queries, k_cache, v_cache, /*has_page_per_row=*/false);
  const AttentionShape& shape = arguments.shape;
  AttentionArgs args =
      arguments.attention(ends, std::nullopt, page_table, query_starts, scale, kOctet);
  AppendArgs& append = args.append =
      arguments.append(q_weight, k_weight, cos, sin, slots, pages, eps);
  arguments.check_input({"heads", heads}, {"out", out},
                        {shape.tokens, append.count_heads(), shape.head_dim});
  if (out.numel() == 0) return;
  if (args.batch.size == 0 || args.batch.capacity == 0) refuse("page_table must not be empty");
  const auto after = [&](Heads first, int count) {
    first.data = static_cast<char*>(first.data) + count * first.head_stride * heads.element_size();
    return first;
  };
  append.q = arguments.to_read(heads);
  append.k = after(append.q, shape.q_heads), append.v = after(append.k, shape.kv_heads);
  args.out = arguments.to_write(out), args.q = append.out = arguments.to_write(queries);
  Cache& cache = args.cache = arguments.cache(/*is_written=*/true);
  cache.keys.outer_stride = k_cache.stride(0), cache.values.outer_stride = v_cache.stride(0);
  cache.first_page = first_page, cache.end_page = end_page;
  append.cache = cache;
  args.next_weight_bytes = hidden_size * shape.q_heads * shape.head_dim * out.element_size();
  // A recording is one step of the engine, which changes its batch only after the last layer.
  if (graph_being_recorded()) {
    on_gpu(out, [&](const auto& stream) {
      if (attention_cuda_appends(args, stream.gpu))
        args.arrivals = recorded_counters(out, kArrivalCounters);
    });
  }
  if (!args.appends()) run(append, out);
  run(args, out);
  arguments.finish();
}

}  // namespace

Operations attention_operations() {
  return {
      {"qk_norm_rope(Tensor(a!) out, Tensor q, Tensor k, Tensor v, Tensor? q_weight, "
       "Tensor? k_weight, Tensor cos, Tensor sin, Tensor(b!) k_cache, Tensor(c!) v_cache, "
       "Tensor slots, float eps, Tensor? pages) -> ()",
       TORCH_BOX(&qk_norm_rope)},
      {"attention(Tensor(a!) out, Tensor q, Tensor k_cache, Tensor v_cache, Tensor ends, "
       "Tensor? starts, Tensor? page_table, Tensor? query_starts, float? scale) -> ()",
       TORCH_BOX(&attention)},
      {"append_and_attend(Tensor(a!) out, Tensor(b!) queries, Tensor heads, Tensor? q_weight, "
       "Tensor? k_weight, float eps, float scale, Tensor cos, Tensor sin, Tensor pages, "
       "Tensor slots, Tensor(c!) k_cache, Tensor(d!) v_cache, Tensor ends, Tensor page_table, "
       "Tensor? query_starts, int first_page, int end_page, int hidden_size) -> ()",
       TORCH_BOX(&append_and_attend)},
  };
}

}  // namespace qk::binding
