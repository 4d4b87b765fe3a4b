// One element to fp32, on the host and on the device.
#pragma once

#include "common/types.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace qk {

QK_HOST_DEVICE float to_float(float value) { return value; }

QK_HOST_DEVICE float to_float(BF16 value) { return bit_cast<float>(uint32_t(value.bits) << 16); }

QK_HOST_DEVICE float to_float(F16 value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  const uint32_t magnitude = value.bits & 0x7FFF;
  const uint32_t special = magnitude >= 0x7C00 ? 0x7F800000 : 0;
  const float size = magnitude < 0x0400
                         ? float(magnitude) * 0x1p-24f
                         : bit_cast<float>(((magnitude << 13) + ((127 - 15) << 23)) | special);
  return value.bits & 0x8000 ? -size : size;
#endif
}

}  // namespace qk
