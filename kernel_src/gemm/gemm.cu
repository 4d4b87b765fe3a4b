// Chooses between Hopper's kernel and the portable one.
#include "gemm/families.h"

namespace qk {

static bool is_for_sm90(const GemmArgs& args, const Gpu& gpu) {
  if constexpr (kHasHopperKernels) return gpu.runs_hopper_kernels() && sm90_serves(args);
  return false;
}

bool gemm_cuda_serves(const GemmArgs& args, const Gpu& gpu) {
  if (args.norm.weight) return is_for_sm90(args, gpu);
  // On sm_100, mma has a small part of the rate that cuBLAS gets from that card's own instruction.
  // It keeps up for as long as reading the weights sets the pace.
  constexpr int kMostTokensOnSm100 = 64;
  const bool cublas_can = args.format == WeightFormat::kPlain;
  return gpu.capability / 10 != 10 || args.m <= kMostTokensOnSm100 || !cublas_can;
}

void gemm_cuda(const GemmArgs& args, const Stream& stream) {
  if constexpr (kHasHopperKernels) {
    if (is_for_sm90(args, stream.gpu)) return gemm_sm90(args, stream);
  }
  gemm_sm80(args, stream);
}

std::vector<Tiling> list_gemm_tilings(const GemmArgs& args, const Gpu& gpu) {
  if constexpr (kHasHopperKernels) {
    if (is_for_sm90(args, gpu)) return list_sm90_tilings(args, gpu);
  }
  return list_sm80_tilings(args, gpu);
}

}  // namespace qk
