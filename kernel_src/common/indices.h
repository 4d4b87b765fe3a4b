// A vector or matrix of int32 or int64, read in place.
#pragma once

#include "common/types.h"

namespace qk {

struct Indices {
  const void* data = nullptr;
  int64_t stride = 0, column_stride = 0;
  bool is_int64 = false;

  QK_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  QK_HOST_DEVICE int64_t at(int64_t row, int64_t column) const {
    const int64_t index = row * stride + column * column_stride;
    return is_int64 ? static_cast<const int64_t*>(data)[index]
                    : static_cast<const int32_t*>(data)[index];
  }

  QK_HOST_DEVICE int64_t operator[](int64_t row) const { return at(row, 0); }
};

}  // namespace qk
