// A block for each row. There is little data: latency bounds the speed.
#include <type_traits>

#include "common/launch.cuh"
#include "common/ptx/grid.cuh"
#include "step/step.h"

namespace qk::step {
namespace {

constexpr int kThreads = 256;

template <class Operation>
__global__ void __launch_bounds__(kThreads)
    for_each_row(const __grid_constant__ Operation operation) {
  // The layers read the tokens' angles and places before their waits.
  if (!std::is_same_v<Operation, Embed>) ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  operation(blockIdx.x, Team{int(threadIdx.x), kThreads});
}

}  // namespace

template <class Operation>
void run_cuda(const Operation& operation, int64_t rows, const Stream& stream) {
  launch<for_each_row<Operation>>({unsigned(rows), kThreads}, stream, operation);
}

template void run_cuda(const Embed&, int64_t, const Stream&);
template void run_cuda(const CountTokens&, int64_t, const Stream&);
template void run_cuda(const Penalize&, int64_t, const Stream&);
template void run_cuda(const Ban&, int64_t, const Stream&);
template void run_cuda(const Advance&, int64_t, const Stream&);

}  // namespace qk::step
