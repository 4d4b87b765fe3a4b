// A block of experts. A token and one of its ids are a pair. Pairs are put in order of their
// experts, go through two grouped products, and are added up by token.
//
// A pair's result does not depend on its place, because a product's rows do not.
#pragma once

#include <algorithm>

#include "common/threads.h"
#include "gemm/gemm.h"

namespace qk::experts {

constexpr int kMostExperts = 4096;  // one block counts them in shared memory

struct Args {
  GemmArgs gate_up, down;  // their `a` and `out` lie in the scratch, with a row for each pair
  int tokens, top_k;
  Matrix x;  // as a product's operand, with rows of gate_up.k
  Indices ids;
  Matrix weights;   // fp32
  Matrix residual;  // optional
  Matrix out;
  bool has_whole_vectors;  // in those two

  int* places;  // of the pairs among the rows. One with an id out of range has -1.
  Group* groups;

  int pairs() const { return tokens * top_k; }

  // Of this many tokens at most, for any ids.
  int most_groups(int most_tokens) const {
    const int64_t partial = std::min(pairs(), gate_up.groups.experts);
    return int(partial + (pairs() - partial) / most_tokens);
  }

  // Places all that lies in the scratch, and returns its size. The results overwrite the tokens.
  int64_t lay_out(void* scratch) {
    const int element = gate_up.dtype == DType::kF32 ? 4 : 2;
    int64_t used = 0;
    const auto take = [&](int64_t bytes) {
      const uintptr_t start = reinterpret_cast<uintptr_t>(scratch) + used;
      used += round_up(bytes, kVectorBytes);
      return reinterpret_cast<void*>(start);
    };
    gate_up.m = down.m = pairs();
    gate_up.a = down.out = {take(int64_t(pairs()) * gate_up.k * element), pairs(), gate_up.k};
    gate_up.out = down.a = {take(int64_t(pairs()) * down.k * element), pairs(), down.k};
    places = static_cast<int*>(take(pairs() * sizeof(int)));
    groups = static_cast<Group*>(take(most_groups(kSmallestGroups) * sizeof(Group)));
    return used;
  }
};

void run_cpu(const Args& args, ParallelFor parallel_for);

void run_cuda(Args args, const Stream& stream);

}  // namespace qk::experts
