#pragma once

#include "common/threads.h"
#include "gemm/gemm.h"

namespace qk {

// Also takes fp32, any K, and rows at any address and stride. It takes no groups.
void gemm_cpu(const GemmArgs& args, ParallelFor parallel_for);

}  // namespace qk
