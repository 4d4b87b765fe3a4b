#include "matrices.h"

namespace qk::binding {
namespace {

// Of a matrix, or of a stack of them.
bool has_dense_rows(const Tensor& tensor) {
  return tensor.sizes().back() <= 1 || tensor.strides().back() == 1;
}

int64_t row_stride(const Tensor& tensor) {
  const int64_t rows = tensor.dim() - 2;
  return tensor.size(rows) > 1 ? tensor.stride(rows) : tensor.sizes().back();
}

int64_t expert_stride(const Tensor& tensor) {
  return tensor.dim() == 3 && tensor.size(0) > 1 ? tensor.stride(0) : 0;
}

bool is_addressable(const Tensor& tensor, int64_t width, int64_t stride, int64_t outer_stride) {
  return tensor.sizes().back() == width && stride >= width &&
         is_vector_aligned(tensor.data_ptr()) &&
         (stride | outer_stride) * tensor.element_size() % kVectorBytes == 0;
}

Tensor padded_copy(const Tensor& tensor, int64_t width) {
  std::vector<int64_t> sizes = tensor.sizes().vec();
  const int64_t given = std::exchange(sizes.back(), width);
  Tensor padded = allocate(tensor, sizes);
  if (given != width) torch::stable::fill_(padded, 0);
  Tensor inside = torch::stable::narrow(padded, -1, 0, given);
  torch::stable::copy_(inside, tensor);
  return padded;
}

// How many elements hold a row of this many weights.
int64_t stored_width(WeightFormat format, int64_t columns) {
  constexpr int kCodesInAnElement = 16 / Int4::kBits;
  return format == WeightFormat::kInt4 ? round_up(columns, kRun) / kCodesInAnElement : columns;
}

}  // namespace

std::optional<Matrix> matrix_in_place(const Tensor& tensor) {
  const std::optional<Rows> rows = rows_in_place(tensor);
  if (!rows || rows->dims > 1) return std::nullopt;
  const int64_t width = tensor.sizes().back();
  return Matrix{rows->data, rows->sizes[0], rows->sizes[0] > 1 ? rows->strides[0] : width};
}

Matrix matrix_to_read(Tensor& tensor) {
  if (!matrix_in_place(tensor)) tensor = torch::stable::contiguous(tensor);
  return *matrix_in_place(tensor);
}

Matrix operand(Tensor& tensor, int64_t k) {
  if (!tensor.is_cuda()) {
    return tensor.numel() ? matrix_to_read(tensor) : Matrix{nullptr, count_rows(tensor)};
  }
  const std::optional<Matrix> matrix = matrix_in_place(tensor);
  if (matrix && is_addressable(tensor, k, matrix->stride, 0)) return *matrix;
  return *matrix_in_place(tensor = padded_copy(tensor, k));
}

void check_residual(const MaybeTensor& residual, Named like, const Tensor& out) {
  if (!residual) return;
  check_like({"residual", *residual}, like);
  check_shape({"residual", *residual}, out.sizes());
  check_disjoint({"out", out}, {"residual", *residual});
}

WeightFormat Weight::format() const {
  if (!scales_) return WeightFormat::kPlain;
  return values_.element_size() == 1 ? WeightFormat::kFp8 : WeightFormat::kInt4;
}

void Weight::check(Sizes shape, Named tokens, Named out) const {
  check_disjoint(out, named());
  if (!scales_) return check_like(named(), tokens), check_shape(named(), shape);
  const Named scales{"a packed weight's scales", *scales_};
  check_same_device(named(), tokens);
  check_same_device(scales, tokens);
  check_disjoint(out, scales);
  const bool is_fp8 = format() == WeightFormat::kFp8;
  if (values_.scalar_type() != (is_fp8 ? ScalarType::Float8_e4m3fn : ScalarType::Short) ||
      scales_->scalar_type() != (is_fp8 ? ScalarType::Float : ScalarType::Int)) {
    refuse(name_, " must have float8_e4m3fn codes with float32 scales, or int16 with int32, got ",
           describe_dtype(values_), " with ", describe_dtype(*scales_));
  }
  check_at_most("a packed weight's block", block_columns_, 1 << 30);
  if (block_columns_ < kRun || (block_columns_ & (block_columns_ - 1)) != 0) {
    refuse(name_, " must have blocks of a power of two columns, from 32 up, got ", block_columns_);
  }
  std::vector<int64_t> sizes = shape.vec();
  sizes.back() = stored_width(format(), shape.back());
  check_shape(named(), sizes);
  sizes.back() = ceil_div(shape.back(), block_columns_);
  sizes.rbegin()[1] = ceil_div(rows(), 1 << (is_fp8 ? Fp8::kRowShift : Int4::kRowShift));
  check_shape(scales, sizes);
}

int Weight::padded(int64_t columns) const {
  check_at_most("K", columns, kMaxExtent);
  if (!values_.is_cuda()) return int(columns);
  const int multiple = format() == WeightFormat::kFp8 ? kVectorBytes : kGemmAlignment;
  return int(round_up(std::max<int64_t>(columns, 1), multiple));
}

void Weight::place(GemmArgs& args, int index) {
  const int64_t width = stored_width(format(), args.k), element = values_.element_size();
  if (!has_dense_rows(values_) ||
      (values_.is_cuda() &&
       !is_addressable(values_, width, row_stride(values_), expert_stride(values_)))) {
    values_ = padded_copy(values_, width);
  }
  args.format = format();
  args.b[index] = {values_.data_ptr(), rows(), row_stride(values_) * (scales_ ? element : 1)};
  args.groups.weight_bytes = expert_stride(values_) * element;
  if (!scales_) return;
  if (!has_dense_rows(*scales_) || scales_->numel() == 0) {
    scales_ = padded_copy(*scales_, ceil_div<int64_t>(args.k, block_columns_));
  }
  args.block_shift = block_shift();
  args.scales[index] = {static_cast<const uint32_t*>(scales_->data_ptr()), row_stride(*scales_)};
  args.groups.scale_words = expert_stride(*scales_);
}

}  // namespace qk::binding
