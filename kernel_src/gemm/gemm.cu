// Chooses between Hopper's kernel and the portable one.
#include "gemm/families.h"

namespace qk {

bool gemm_cuda_serves(const Gpu& gpu, int64_t m) {
  // On sm_100, mma has a small part of the rate that cuBLAS gets from that card's own instruction.
  // It keeps up for as long as reading the weights sets the pace.
  constexpr int kMostTokensOnSm100 = 64;
  return gpu.capability / 10 != 10 || m <= kMostTokensOnSm100;
}

void gemm_cuda(const GemmArgs& args, const Stream& stream) {
  if constexpr (kHasHopperKernels) {
    if (stream.gpu.runs_hopper_kernels()) return gemm_sm90(args, stream);
  }
  gemm_sm80(args, stream);
}

std::vector<Tiling> list_gemm_tilings(const GemmArgs& args, const Gpu& gpu) {
  if constexpr (kHasHopperKernels) {
    if (gpu.runs_hopper_kernels()) return list_sm90_tilings(args, gpu);
  }
  return list_sm80_tilings(args, gpu);
}

}  // namespace qk
