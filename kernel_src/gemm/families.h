// The two families of GPU kernels, which give the same bits.
#pragma once

#include "gemm/tuning.h"

namespace qk {

void gemm_sm80(const GemmArgs& args, const Stream& stream);

bool sm90_serves(const GemmArgs& args);
void gemm_sm90(const GemmArgs& args, const Stream& stream);

std::vector<Tiling> list_sm80_tilings(const GemmArgs& args, const Gpu& gpu);
std::vector<Tiling> list_sm90_tilings(const GemmArgs& args, const Gpu& gpu);

}  // namespace qk
