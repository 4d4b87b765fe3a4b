// Lets tests and the tuning sweep see the ways to cut up a product, and overrule the choice.
#pragma once

#include <stdexcept>
#include <vector>

#include "gemm/gemm.h"

namespace qk {

// In the words of sm90/plan.h. The portable kernel is always flipped, and has one group.
struct Tiling {
  int flipped, width, warpgroups, group_rows, weight_cluster, token_cluster;
  double cycles;  // by the cost model, which chooses the least
};

// Reads only the sizes and flags of `args`.
std::vector<Tiling> list_gemm_tilings(const GemmArgs& args, const Gpu& gpu);

// Unless it is negative, this thread's products take the tiling that has this index in their list.
inline thread_local int forced_gemm_tiling = -1;

inline void check_forced_tiling(size_t tilings) {
  if (size_t(forced_gemm_tiling) < tilings) return;
  throw std::runtime_error("this product has no tiling with the forced index");
}

}  // namespace qk
