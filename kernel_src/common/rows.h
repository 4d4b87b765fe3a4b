// Where the rows of a strided tensor lie, for a tensor that is dense in its last dimension.
#pragma once

#include "common/types.h"

namespace qk {

struct Rows {
  // Dimensions that are contiguous with each other count as one.
  static constexpr int kMaxDims = 4;

  void* data = nullptr;
  int dims = 1;
  int64_t sizes[kMaxDims] = {};    // innermost first
  int64_t strides[kMaxDims] = {};  // in elements

  template <class T>
  QK_HOST_DEVICE T* at(int64_t row) const {
    T* pointer = static_cast<T*>(data);
    if (dims == 1) return pointer + row * strides[0];
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int d = 0; d < dims - 1; ++d) {
      const int64_t outer = row / sizes[d];
      pointer += (row - outer * sizes[d]) * strides[d];
      row = outer;
    }
    return pointer + row * strides[dims - 1];
  }

  bool every_row_is_vector_aligned(int element_bytes) const {
    for (int d = 0; d < dims; ++d) {
      if (strides[d] * element_bytes % kVectorBytes != 0) return false;
    }
    return is_vector_aligned(data);
  }
};

}  // namespace qk
