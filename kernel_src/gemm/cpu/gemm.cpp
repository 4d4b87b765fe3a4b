// Weights are read where they lie, with K along the lanes of a vector. Each lane sums its share of
// a chunk of K, then the lanes are added, then the chunks. That order depends on K alone, so tiles,
// blocks and threads change no bit. Few tokens are bound by memory, many by the multipliers.
#include "gemm/cpu/gemm.h"

#define QK_EACH_ISA "gemm/cpu/product.h"
#include "common/cpu/each_isa.h"

namespace qk {

void gemm_cpu(const GemmArgs& args, ParallelFor parallel_for) {
  QK_FOR_THIS_CPU(gemm)(args, parallel_for);
}

}  // namespace qk
