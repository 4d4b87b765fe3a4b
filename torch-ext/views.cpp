#include "views.h"

namespace qk::binding {

Tensor allocate(const Tensor& like, Sizes sizes, std::optional<ScalarType> type) {
  // Through the dispatcher, torch's own exception reaches the user when memory runs out.
  return torch::stable::new_empty(like, sizes, type);
}

std::vector<int64_t> with_width(const Tensor& like, int64_t width) {
  std::vector<int64_t> sizes = like.sizes().vec();
  sizes.back() = width;
  return sizes;
}

std::optional<Rows> rows_in_place(const Tensor& tensor) {
  const Sizes sizes = tensor.sizes(), strides = tensor.strides();
  if (sizes.back() > 1 && strides.back() != 1) return std::nullopt;
  Rows rows{tensor.data_ptr(), 0};
  for (int d = int(sizes.size()) - 2; d >= 0; --d) {
    if (sizes[d] == 1) continue;
    const int inner = rows.dims - 1;
    if (inner >= 0 && strides[d] == rows.sizes[inner] * rows.strides[inner]) {
      rows.sizes[inner] *= sizes[d];
      continue;
    }
    if (rows.dims == Rows::kMaxDims) return std::nullopt;
    rows.sizes[rows.dims] = sizes[d];
    rows.strides[rows.dims++] = strides[d];
  }
  if (rows.dims == 0) rows.dims = rows.sizes[0] = 1;
  return rows;
}

Rows rows_to_read(Tensor& tensor) {
  if (const std::optional<Rows> rows = rows_in_place(tensor)) return *rows;
  tensor = torch::stable::contiguous(tensor);
  return *rows_in_place(tensor);
}

Indices indices_to_read(const char* name, Tensor& tensor) {
  const DType dtype = real_dtype({name, tensor});
  if (!is_integer(dtype)) refuse(name, " must have an integer dtype, got ", describe_dtype(tensor));
  if (dtype != DType::kI32 && dtype != DType::kI64) {
    tensor = torch::stable::to(tensor, ScalarType::Long);
  }
  const Sizes strides = tensor.strides();
  return {tensor.data_ptr(), strides[0], strides.size() > 1 ? strides[1] : 0, dtype != DType::kI32};
}

int64_t count_rows(const Tensor& tensor) {
  const Sizes sizes = tensor.sizes();
  int64_t rows = 1;
  for (size_t d = 0; d + 1 < sizes.size(); ++d) rows *= sizes[d];
  return rows;
}

void on_cpu(int64_t count, int64_t cost, const std::function<void(int64_t, int64_t)>& work) {
  constexpr int64_t kElementsPerThread = 1 << 15;
  const int64_t grain = ceil_div(kElementsPerThread, cost);
  count <= grain ? work(0, count) : torch::stable::parallel_for(0, count, grain, work);
}

}  // namespace qk::binding
