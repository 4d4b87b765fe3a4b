// The kernels of Hopper's GEMM for packed weights. Each serves grouped products too.
#include "gemm/sm90/kernel.cuh"

namespace qk::sm90 {

void launch_packed(const Params& params, const Stream& stream) {
  dispatch_half(params.args.dtype, [&](auto type) {
    dispatch_packed(params.args.format, [&](auto format) {
      using T = decltype(type);
      using Format = decltype(format);
      launch_form<T, Format, Form::kUsual, Grouping::kMaybe>(params, stream, PackedWidths{});
      launch_form<T, Format, Form::kGated, Grouping::kMaybe>(params, stream, PackedWidths{});
    });
  });
}

}  // namespace qk::sm90
