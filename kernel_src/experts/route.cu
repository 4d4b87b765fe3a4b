// A warp for each token. There is little data: latency bounds the speed.
#include "common/launch.cuh"
#include "common/ptx/grid.cuh"
#include "common/warp.cuh"
#include "experts/route.h"

namespace qk::experts {
namespace {

constexpr int kWarps = 4;

struct Warp {
  static constexpr int kSize = kWarpSize;

  QK_DEVICE int rank() const { return lane_index(); }
  QK_DEVICE uint64_t max(uint64_t key) const { return warp_max(key); }
  QK_DEVICE float sum(float value) const { return warp_sum(value); }
};

template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize) route(const __grid_constant__ RouteArgs args) {
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  const int64_t token = int64_t(blockIdx.x) * kWarps + warp_index();
  if (token < args.logits.rows) route_token<T>(args, token, Warp{});
}

}  // namespace

void route_cuda(const RouteArgs& args, const Stream& stream) {
  const LaunchShape shape{unsigned(ceil_div(args.logits.rows, kWarps)), kWarps * kWarpSize};
  dispatch_float(args.dtype,
                 [&](auto type) { launch<route<decltype(type)>>(shape, stream, args); });
}

}  // namespace qk::experts
