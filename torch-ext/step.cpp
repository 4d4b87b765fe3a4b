// The engine's own operations. It makes their tensors, so they copy none and take only one layout.
#include "step/step.h"

#include "step/combine.h"
#include "views.h"

namespace qk::binding {
namespace {

// Checks tensors against the first one's device and number of rows.
class Arguments {
 public:
  explicit Arguments(Named first) : first_(first) {
    check_dims(first, 1, 2, "[rows, ...]");
    check_at_most("the number of rows", rows(), INT32_MAX);
  }

  int64_t rows() const { return first_.tensor.size(0); }

  template <class T>
  T* dense(Named arg, ScalarType type, Sizes sizes) const {
    check_same_device(arg, first_);
    check_shape(arg, sizes);
    if (arg.tensor.scalar_type() != type || !arg.tensor.is_contiguous()) {
      refuse(arg.name, " must be a contiguous tensor of ", torch::headeronly::toString(type));
    }
    return static_cast<T*>(arg.tensor.data_ptr());
  }

  int64_t* integers(Named arg, Sizes sizes) const {
    return dense<int64_t>(arg, ScalarType::Long, sizes);
  }
  int64_t* one_each(Named arg) const { return integers(arg, {rows()}); }
  Indices indices(Named arg, Sizes sizes) const {
    return {integers(arg, sizes), sizes.size() > 1 ? sizes[1] : 1, 1, true};
  }
  Indices indices(Named arg) const { return indices(arg, {rows()}); }

  step::Logits logits(const Tensor& tensor) const {
    const int64_t vocabulary = tensor.sizes().back();
    return {dense<float>({"logits", tensor}, ScalarType::Float, {rows(), vocabulary}), vocabulary};
  }

  step::Vocabularies vocabularies(const Tensor& entries, const Tensor& sizes,
                                  const Tensor& texts) const {
    check_dims({"entries", entries}, 3, 3, "[texts, capacity, 2]");
    const int64_t count = entries.size(0), capacity = entries.size(1);
    return {dense<step::Vocabularies::Entry>({"entries", entries}, ScalarType::Int,
                                             {count, capacity, 2}),
            dense<int32_t>({"sizes", sizes}, ScalarType::Int, {count}), count, capacity,
            indices({"texts", texts})};
  }

  template <class Operation>
  void run(const Operation& operation) const {
    constexpr int64_t kUsualCost = 1024;
    if (rows() == 0) return;
    if (first_.tensor.is_cuda()) {
      on_gpu(first_.tensor, [&](const auto& stream) { step::run_cuda(operation, rows(), stream); });
    } else {
      on_cpu(rows(), kUsualCost, [&](int64_t first, int64_t end) {
        for (int64_t row = first; row < end; ++row) operation(row, step::Team{0, 1});
      });
    }
  }

 private:
  Named first_;
};

void embed(Tensor hidden, Tensor cos, Tensor sin, Tensor pages, Tensor slots, Tensor embeddings,
           const Tensor& tokens, const Tensor& positions, const Tensor& ends,
           const MaybeTensor& sequences, const Tensor& page_table, int64_t page_size,
           const Tensor& frequencies, double scale) {
  const Arguments arguments({"hidden", hidden});
  check_dims({"embeddings", embeddings}, 2, 2, "[vocabulary, hidden]");
  check_dims({"page_table", page_table}, 2, 2, "[batch, pages]");
  check_like({"embeddings", embeddings}, {"hidden", hidden});
  const int64_t rows = arguments.rows(), width = embeddings.size(1), pairs = frequencies.numel();
  step::Embed embed{};
  embed.tokens = arguments.indices({"tokens", tokens});
  embed.positions = arguments.indices({"positions", positions});
  embed.ends = arguments.indices({"ends", ends});
  if (sequences) embed.sequences = arguments.indices({"sequences", *sequences});
  embed.page_table = arguments.indices({"page_table", page_table}, page_table.sizes());
  embed.batch = page_table.size(0), embed.capacity = page_table.size(1) * page_size;
  check_at_most("the capacity", embed.capacity, INT32_MAX);
  embed.page_size = int(page_size);
  const Rows table = rows_to_read(embeddings);
  const int element = int(hidden.element_size());
  embed.embeddings = static_cast<const char*>(table.data);
  embed.vocabulary = embeddings.size(0);
  embed.embedding_stride = table.strides[0] * element, embed.row_bytes = width * element;
  embed.hidden = arguments.dense<char>({"hidden", hidden}, hidden.scalar_type(), {rows, width});
  embed.has_whole_vectors = table.every_row_is_vector_aligned(element) &&
                            embed.row_bytes % kVectorBytes == 0 && is_vector_aligned(embed.hidden);
  embed.frequencies =
      arguments.dense<float>({"frequencies", frequencies}, ScalarType::Float, {pairs});
  embed.pairs = int(pairs), embed.scale = float(scale);
  embed.cos = arguments.dense<float>({"cos", cos}, ScalarType::Float, {rows, 2 * pairs});
  embed.sin = arguments.dense<float>({"sin", sin}, ScalarType::Float, {rows, 2 * pairs});
  embed.pages = arguments.one_each({"pages", pages});
  embed.slots = arguments.one_each({"slots", slots});
  arguments.run(embed);
}

void combine(Tensor out, Tensor first, Tensor second, bool gates) {
  constexpr int64_t kMaxWidth = 1 << 25;
  const Arguments arguments({"out", out});
  const int64_t rows = arguments.rows(), width = out.sizes().back();
  const int element = int(out.element_size());
  check_at_most("the width", width, kMaxWidth);
  step::CombineArgs args{float_dtype({"out", out}), gates};
  args.rows = rows, args.width = width;
  args.out = arguments.dense<char>({"out", out}, out.scalar_type(), {rows, width});
  args.has_whole_vectors = is_vector_aligned(args.out) && width * element % kVectorBytes == 0;
  const auto read = [&](const char* name, Tensor& tensor, int64_t& stride) {
    check_like({name, tensor}, {"out", out});
    check_shape({name, tensor}, {rows, width});
    const Rows found = rows_to_read(tensor);
    args.has_whole_vectors &= found.every_row_is_vector_aligned(element);
    stride = found.strides[0];
    return found.data;
  };
  args.first = read("first", first, args.first_stride);
  args.second = read("second", second, args.second_stride);
  if (out.numel() == 0) return;
  if (out.is_cuda()) {
    on_gpu(out, [&](const auto& stream) { step::combine_cuda(args, stream); });
  } else {
    on_cpu(rows, width, [&](int64_t row, int64_t end) { step::combine_cpu(args, row, end); });
  }
}

void count_tokens(Tensor entries, Tensor sizes, const Tensor& texts, const Tensor& tokens) {
  const Arguments arguments({"texts", texts});
  arguments.run(step::CountTokens{arguments.vocabularies(entries, sizes, texts),
                                  arguments.indices({"tokens", tokens})});
}

void penalize(Tensor logits, const Tensor& entries, const Tensor& sizes, const Tensor& texts,
              double repetition, double presence, double frequency) {
  const Arguments arguments({"logits", logits});
  arguments.run(step::Penalize{arguments.logits(logits),
                               arguments.vocabularies(entries, sizes, texts), float(repetition),
                               float(presence), float(frequency)});
}

void ban(Tensor logits, const Tensor& tokens, const Tensor& step, int64_t steps) {
  const Arguments arguments({"logits", logits});
  arguments.run(step::Ban{arguments.logits(logits),
                          arguments.indices({"tokens", tokens}, {tokens.numel()}),
                          arguments.indices({"step", step}, {1}), tokens.numel(), steps});
}

void advance(Tensor tokens, Tensor positions, Tensor ends, Tensor steps, const Tensor& drawn) {
  const Arguments arguments({"drawn", drawn});
  arguments.run(
      step::Advance{arguments.indices({"drawn", drawn}), arguments.one_each({"tokens", tokens}),
                    arguments.one_each({"positions", positions}),
                    arguments.one_each({"ends", ends}), arguments.one_each({"steps", steps})});
}

}  // namespace

Operations step_operations() {
  return {
      {"embed(Tensor(a!) hidden, Tensor(b!) cos, Tensor(c!) sin, Tensor(d!) pages, "
       "Tensor(e!) slots, Tensor embeddings, Tensor tokens, Tensor positions, Tensor ends, "
       "Tensor? sequences, Tensor page_table, int page_size, Tensor frequencies, float scale) -> "
       "()",
       TORCH_BOX(&embed)},
      {"combine(Tensor(a!) out, Tensor first, Tensor second, bool gates) -> ()",
       TORCH_BOX(&combine)},
      {"count_tokens(Tensor(a!) entries, Tensor(b!) sizes, Tensor texts, Tensor tokens) -> ()",
       TORCH_BOX(&count_tokens)},
      {"penalize(Tensor(a!) logits, Tensor entries, Tensor sizes, Tensor texts, float repetition, "
       "float presence, float frequency) -> ()",
       TORCH_BOX(&penalize)},
      {"ban(Tensor(a!) logits, Tensor tokens, Tensor step, int steps) -> ()", TORCH_BOX(&ban)},
      {"advance(Tensor(a!) tokens, Tensor(b!) positions, Tensor(c!) ends, Tensor(d!) steps, "
       "Tensor drawn) -> ()",
       TORCH_BOX(&advance)},
  };
}

}  // namespace qk::binding
