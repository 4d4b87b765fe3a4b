#include <cmath>

#include "common/simd.h"
#include "step/combine.h"

namespace qk::step {

void combine_cpu(const CombineArgs& args, int64_t first_row, int64_t end_row) {
  dispatch_float(args.dtype, [&](auto type) {
    using T = decltype(type);
    for (int64_t row = first_row; row < end_row; ++row) {
      const T* first = static_cast<const T*>(args.first) + row * args.first_stride;
      const T* second = static_cast<const T*>(args.second) + row * args.second_stride;
      T* out = static_cast<T*>(args.out) + row * args.width;
      for (int64_t i = 0; i < args.width; i += simd::kLanes) {
        simd::Floats x = simd::load(first + i, args.width - i);
        const simd::Floats y = simd::load(second + i, args.width - i);
        for (int lane = 0; lane < simd::kLanes && args.gates; ++lane)
          x[lane] /= 1 + std::exp(-x[lane]);
        simd::store(out + i, args.gates ? x * y : x + y, args.width - i);
      }
    }
  });
}

}  // namespace qk::step
