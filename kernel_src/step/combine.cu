// A thread for each vector of a row. Memory bounds the speed.
#include "common/launch.cuh"
#include "common/ptx/grid.cuh"
#include "common/vector.cuh"
#include "step/combine.h"

namespace qk::step {
namespace {

constexpr int kThreads = 256;

template <class T>
__global__ void __launch_bounds__(kThreads) combine(const __grid_constant__ CombineArgs args) {
  constexpr int kLength = kVectorLength<T>;
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  const int64_t row = blockIdx.x, column = int64_t(blockIdx.y * kThreads + threadIdx.x) * kLength;
  if (column >= args.width) return;
  const T* first = static_cast<const T*>(args.first) + row * args.first_stride + column;
  const T* second = static_cast<const T*>(args.second) + row * args.second_stride + column;
  T* out = static_cast<T*>(args.out) + row * args.width + column;
  const auto of = [&](float x, float y) {
    return args.gates ? __fdividef(x, 1 + __expf(-x)) * y : x + y;
  };
  if (args.has_whole_vectors) {
    const auto x = Vector<T>::load(first), y = Vector<T>::load(second);
    return Vector<T>::of([&](int i) { return of(x[i], y[i]); }).store(out);
  }
  for (int i = 0; i < kLength && column + i < args.width; ++i) {
    out[i] = from_float<T>(of(to_float(first[i]), to_float(second[i])));
  }
}

}  // namespace

void combine_cuda(const CombineArgs& args, const Stream& stream) {
  dispatch_float(args.dtype, [&](auto type) {
    using T = decltype(type);
    const dim3 grid(args.rows, ceil_div(args.width, kThreads * kVectorLength<T>));
    launch<combine<T>>({grid, kThreads}, stream, args);
  });
}

}  // namespace qk::step
