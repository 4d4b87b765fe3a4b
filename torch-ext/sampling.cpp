#include "sampling/filters.h"
#include "views.h"

namespace qk::binding {
namespace {

std::vector<int64_t> without_ones(Sizes sizes) {
  std::vector<int64_t> kept;
  std::copy_if(sizes.begin(), sizes.end(), std::back_inserter(kept),
               [](int64_t n) { return n != 1; });
  return kept;
}

// Turns parameters into PerRow, and keeps alive any copies that this takes.
class Parameters {
 public:
  Parameters(Named scores, Sizes batch)
      : scores_(scores), batch_(batch), rows_(count_rows(scores.tensor)) {}

  template <class T>
  PerRow<T> of(const char* name, const MaybeTensor& given, T constant, bool may_be_shared = true) {
    if (!given) return {constant};
    DType dtype = real_dtype({name, *given});
    if (given->is_cuda()) check_same_device({name, *given}, scores_);
    const int64_t count = given->numel();
    const bool one_each = count == rows_ && (given->dim() <= 1 ||
                                             without_ones(given->sizes()) == without_ones(batch_));
    if (!one_each && !(may_be_shared && count == 1)) {
      refuse(name, " must have one value for each row of ", scores_.name, ", shape ",
             describe(batch_), ", got ", describe(given->sizes()));
    }
    Tensor flat = given->dim() == 1 ? *given : torch::stable::reshape(*given, {count});
    if (!is_parameter_dtype(dtype)) {
      const bool whole = std::is_integral_v<T> && is_integer(dtype);
      Tensor widened = allocate(flat, flat.sizes(), whole ? ScalarType::Long : ScalarType::Double);
      flat = torch::stable::copy_(widened, flat);
      dtype = real_dtype({name, flat});
    }
    if (scores_.tensor.is_cuda() && !flat.is_cuda())
      flat = uploaded(torch::stable::contiguous(flat));
    kept_.push_back(flat);
    return {constant, flat.data_ptr(), count == 1 ? 0 : flat.stride(0), dtype};
  }

 private:
  Tensor uploaded(const Tensor& source) const {
    const Tensor target = allocate(scores_.tensor, source.sizes(), source.scalar_type());
    on_gpu(target, [&](const auto& stream) {
      upload(target.data_ptr(), source.data_ptr(), source.numel() * source.element_size(), stream);
    });
    return target;
  }

  Named scores_;
  Sizes batch_;
  int64_t rows_;
  std::vector<Tensor> kept_;
};

// Each parameter comes as a tensor with a value for each row, or else as a number.
std::tuple<Tensor, Tensor> sample(const Tensor& scores, bool from_probs, bool with_logprobs,
                                  const Tensor& seeds, const MaybeTensor& offsets, int64_t offset,
                                  const MaybeTensor& temperatures, double temperature,
                                  const MaybeTensor& top_ks, int64_t top_k,
                                  const MaybeTensor& top_ps, double top_p,
                                  const MaybeTensor& min_ps, double min_p) {
  const Named named{from_probs ? "probs" : "logits", scores};
  check_dims(named, 1, INT64_MAX, "[..., vocabulary]");
  SamplingArgs args{};
  args.dtype = float_dtype(named);
  args.from_probs = from_probs;
  args.rows = count_rows(scores);
  const int64_t vocabulary = scores.sizes().back();
  if (vocabulary == 0 && args.rows > 0) {
    refuse(named.name, " must have at least one token in a row, got shape ",
           describe(scores.sizes()));
  }
  check_at_most("the vocabulary", vocabulary, kMaxVocabulary);
  check_at_most("the number of rows", args.rows, INT32_MAX);
  args.vocabulary = int(vocabulary);
  if (!sampling::is_temperature(temperature)) {
    refuse("temperature must be finite and not negative, got ", temperature);
  }
  if (!sampling::is_fraction(top_p)) refuse("top_p must be from 0 to 1, got ", top_p);
  if (!sampling::is_fraction(min_p)) refuse("min_p must be from 0 to 1, got ", min_p);
  // Floating-point seeds would silently lose the low bits that tell them apart.
  if (!is_integer(real_dtype({"seeds", seeds}))) {
    refuse("seeds must have an integer dtype, got ", describe_dtype(seeds));
  }

  const Sizes batch = scores.sizes().slice(0, scores.dim() - 1);
  Parameters parameters(named, batch);
  args.temperature = parameters.of("temperature", temperatures, temperature);
  args.top_k = parameters.of("top_k", top_ks, double(top_k));
  args.top_p = parameters.of("top_p", top_ps, top_p);
  args.min_p = parameters.of("min_p", min_ps, min_p);
  args.offset = parameters.of("offsets", offsets, offset);
  args.seed = parameters.of("seeds", seeds, int64_t(0), /*may_be_shared=*/false);

  const int64_t none[] = {0};
  const Tensor ids = allocate(scores, batch, ScalarType::Long);
  const Tensor logprobs = allocate(scores, with_logprobs ? batch : Sizes(none), ScalarType::Float);
  if (args.rows == 0) return {ids, logprobs};
  args.ids = static_cast<int64_t*>(ids.data_ptr());
  args.logprobs = with_logprobs ? static_cast<float*>(logprobs.data_ptr()) : nullptr;
  Tensor readable = scores;
  args.scores = rows_to_read(readable);
  if (scores.is_cuda()) {
    on_gpu(scores, [&](const auto& stream) { sample_cuda(args, stream); });
  } else {
    on_cpu(args.rows, vocabulary,
           [&](int64_t first, int64_t end) { sample_cpu(args, first, end); });
  }
  return {ids, logprobs};
}

}  // namespace

Operations sampling_operations() {
  return {
      {"sample(Tensor scores, bool from_probs, bool with_logprobs, Tensor seeds, Tensor? offsets, "
       "SymInt offset, Tensor? temperatures, float temperature, Tensor? top_ks, SymInt top_k, "
       "Tensor? top_ps, float top_p, Tensor? min_ps, float min_p) -> (Tensor, Tensor)",
       TORCH_BOX(&sample)},
  };
}

}  // namespace qk::binding
