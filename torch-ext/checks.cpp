#include "checks.h"

#include <algorithm>
#include <cfloat>

namespace qk::binding {
namespace {

using torch::headeronly::ScalarType;

struct KnownType {
  ScalarType type;
  DType dtype;
  const char* name;
};

constexpr KnownType kKnownTypes[] = {
    {ScalarType::BFloat16, DType::kBF16, "bfloat16"}, {ScalarType::Half, DType::kF16, "float16"},
    {ScalarType::Float, DType::kF32, "float32"},      {ScalarType::Double, DType::kF64, "float64"},
    {ScalarType::Char, DType::kI8, "int8"},           {ScalarType::Short, DType::kI16, "int16"},
    {ScalarType::Int, DType::kI32, "int32"},          {ScalarType::Long, DType::kI64, "int64"},
    {ScalarType::Byte, DType::kU8, "uint8"},          {ScalarType::UInt16, DType::kU16, "uint16"},
    {ScalarType::UInt32, DType::kU32, "uint32"},      {ScalarType::UInt64, DType::kU64, "uint64"}};

const KnownType* find_type(const Tensor& tensor) {
  const ScalarType type = tensor.scalar_type();
  for (const KnownType& known : kKnownTypes) {
    if (known.type == type) return &known;
  }
  return nullptr;
}

std::string describe_device(const Tensor& tensor) {
  return tensor.is_cuda() ? "cuda:" + std::to_string(tensor.get_device_index()) : "cpu";
}

// The bytes that a tensor reaches. Dimensions whose stride is a multiple of `period` are left out.
struct Span {
  int64_t start, length;

  explicit Span(const Tensor& tensor, int64_t period = 0)
      : start(reinterpret_cast<intptr_t>(tensor.data_ptr())), length(tensor.element_size()) {
    const int64_t element = length;
    const Sizes sizes = tensor.sizes(), strides = tensor.strides();
    for (size_t d = 0; d < sizes.size(); ++d) {
      const int64_t stride = strides[d] * element;
      if (period == 0 || stride % period != 0) length += (sizes[d] - 1) * stride;
    }
  }
};

// Slices of one buffer, such as q and k of a fused projection, interleave without touching: in
// every period of one of the strides, each keeps to its own part.
bool interleave(const Tensor& a, const Tensor& b) {
  for (const int64_t stride : a.strides()) {
    const int64_t period = stride * a.element_size();
    if (period == 0) continue;
    const Span first(a, period), second(b, period);
    const int64_t gap = ((second.start - first.start) % period + period) % period;
    if (first.length <= gap && gap + second.length <= period) return true;
  }
  return false;
}

}  // namespace

std::string describe(Sizes sizes) {
  std::string text;
  for (const int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

std::string describe_dtype(const Tensor& tensor) {
  const KnownType* known = find_type(tensor);
  return known ? known->name : torch::headeronly::toString(tensor.scalar_type());
}

DType real_dtype(Named arg) {
  if (const KnownType* known = find_type(arg.tensor)) return known->dtype;
  refuse(arg.name, " must have an integer or floating-point dtype, got ",
         describe_dtype(arg.tensor));
}

DType float_dtype(Named arg) {
  const KnownType* known = find_type(arg.tensor);
  if (known && is_float(known->dtype)) return known->dtype;
  refuse(arg.name, " must be float16, bfloat16 or float32, got ", describe_dtype(arg.tensor));
}

void check_dims(Named arg, int64_t least, int64_t most, const char* layout) {
  if (arg.tensor.dim() >= least && arg.tensor.dim() <= most) return;
  refuse(arg.name, " must have shape ", layout, ", got ", describe(arg.tensor.sizes()));
}

void check_shape(Named arg, Sizes expected) {
  if (arg.tensor.sizes().equals(expected)) return;
  refuse(arg.name, " must have shape ", describe(expected), ", got ", describe(arg.tensor.sizes()));
}

void check_at_most(const char* what, int64_t value, int64_t limit) {
  if (value > limit) refuse(what, " must be at most ", limit, ", got ", value);
}

void check_eps(double eps) {
  if (!(eps >= 0 && eps <= FLT_MAX)) refuse("eps must be finite and not negative, got ", eps);
}

void check_same_device(Named arg, Named reference) {
  if (arg.tensor.is_cuda() == reference.tensor.is_cuda() &&
      (!arg.tensor.is_cuda() ||
       arg.tensor.get_device_index() == reference.tensor.get_device_index())) {
    return;
  }
  refuse(arg.name, " must be on ", describe_device(reference.tensor), " like ", reference.name,
         ", got ", describe_device(arg.tensor));
}

void check_like(Named arg, Named reference) {
  check_same_device(arg, reference);
  if (arg.tensor.scalar_type() == reference.tensor.scalar_type()) return;
  refuse(arg.name, " must be ", describe_dtype(reference.tensor), " like ", reference.name,
         ", got ", describe_dtype(arg.tensor));
}

bool check_like_or_fp32(Named arg, Named reference) {
  check_same_device(arg, reference);
  const ScalarType type = arg.tensor.scalar_type();
  if (type == ScalarType::Float || type == reference.tensor.scalar_type()) {
    return type == ScalarType::Float;
  }
  refuse(arg.name, " must be float32 or have the dtype of ", reference.name, " (",
         describe_dtype(reference.tensor), "), got ", describe_dtype(arg.tensor));
}

void check_no_self_overlap(Named out) {
  if (out.tensor.is_contiguous()) return;
  std::vector<std::pair<int64_t, int64_t>> dims;
  for (int64_t d = 0; d < out.tensor.dim(); ++d) {
    if (out.tensor.size(d) > 1) dims.emplace_back(out.tensor.stride(d), out.tensor.size(d));
  }
  std::sort(dims.begin(), dims.end());
  int64_t reach = 1;
  for (const auto& [stride, size] : dims) {
    if (stride < reach) {
      refuse(out.name, " must not overlap itself, got shape ", describe(out.tensor.sizes()),
             " with strides ", describe(out.tensor.strides()));
    }
    reach += (size - 1) * stride;
  }
}

void check_disjoint(Named out, Named input) {
  if (out.tensor.numel() == 0 || input.tensor.numel() == 0) return;
  const Span a(out.tensor), b(input.tensor);
  const bool apart = a.start + a.length <= b.start || b.start + b.length <= a.start;
  if (apart || interleave(out.tensor, input.tensor)) return;
  refuse(out.name, " must not overlap ", input.name, ", got tensors that share memory");
}

bool is_same_view(const Tensor& a, const Tensor& b) {
  if (a.data_ptr() != b.data_ptr() || !a.sizes().equals(b.sizes())) return false;
  for (int64_t d = 0; d < a.dim(); ++d) {
    if (a.size(d) > 1 && a.stride(d) != b.stride(d)) return false;
  }
  return true;
}

}  // namespace qk::binding
