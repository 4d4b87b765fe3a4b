// From tensors to the matrices of a product.
#pragma once

#include "gemm/gemm.h"
#include "views.h"

namespace qk::binding {

// Leaves room for a last tile to reach past the end within the copy engine's 32-bit coordinates.
constexpr int64_t kMaxExtent = (int64_t(1) << 31) - 4096;

// Nothing unless the rows are dense and evenly spaced.
std::optional<Matrix> matrix_in_place(const Tensor& tensor);

// Where a tensor is no matrix, first replaces it by a copy.
Matrix matrix_to_read(Tensor& tensor);

// Where the kernels cannot address an operand, first replaces it by a copy padded to k columns.
Matrix operand(Tensor& tensor, int64_t k);

// It is optional, and has the dtype of `like` and the shape of `out`.
void check_residual(const MaybeTensor& residual, Named like, const Tensor& out);

// A matrix of weights, or a stack of them. With scales, `values` are a packed weight's codes.
class Weight {
 public:
  Weight(const char* name, const Tensor& values, const MaybeTensor& scales = std::nullopt,
         int64_t block_columns = 0)
      : name_(name), values_(values), scales_(scales), block_columns_(block_columns) {}

  Named named() const { return {name_, values_}; }
  int64_t rows() const { return values_.size(values_.dim() - 2); }
  WeightFormat format() const;
  int block_shift() const { return scales_ ? __builtin_ctzll(block_columns_) : 0; }

  // `shape` is that of the weight unpacked.
  void check(Sizes shape, Named tokens, Named out) const;

  // A product's K: on a GPU, tokens and weights both end on whole vectors.
  int padded(int64_t columns) const;

  // Makes it args.b[index], given args.k. It must outlive the launch, since it may hold a copy.
  void place(GemmArgs& args, int index);

 private:
  const char* name_;
  Tensor values_;
  MaybeTensor scales_;
  int64_t block_columns_;
};

}  // namespace qk::binding
