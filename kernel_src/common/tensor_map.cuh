// Describes a tensor of 16-bit values to Hopper's copy engine.
#pragma once

#include <cudaTypedefs.h>

#include <stdexcept>
#include <string>

#include "common/launch.cuh"

namespace qk {

// Dimensions go from the innermost out. `strides` are in bytes, and leave out the innermost. The
// thread needs a context, which cudaSetDevice gives it.
inline CUtensorMap encode_tensor_map(void* data, int dims, const cuuint64_t* sizes,
                                     const cuuint64_t* strides, const cuuint32_t* box,
                                     int swizzle_bytes) {
  // From the runtime, because kernel-builder does not link the driver's library.
  static const auto encode = [] {
    void* function = nullptr;
    check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                                cudaEnableDefault),
               "looking up cuTensorMapEncodeTiled");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  const CUtensorMapSwizzle swizzle = swizzle_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : swizzle_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                     : swizzle_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                           : CU_TENSOR_MAP_SWIZZLE_NONE;
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, dims, data, sizes, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled failed with error " + std::to_string(status));
  }
  return map;
}

}  // namespace qk
