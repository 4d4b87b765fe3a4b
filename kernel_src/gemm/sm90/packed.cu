// The kernels of Hopper's GEMM for packed weights.
#include "gemm/sm90/kernel.cuh"

namespace qk::sm90 {

template <class T, class Format, Grouping kGrouping, int... kWidths>
static void launch_forms(const Params& params, const Stream& stream,
                         std::integer_sequence<int, kWidths...> widths) {
  launch_form<T, Format, Form::kUsual, kGrouping>(params, stream, widths);
  launch_form<T, Format, Form::kGated, kGrouping>(params, stream, widths);
}

// A kernel serves grouped products too, but for the narrowest, whose start is much of its time.
template <class T, class Format, int... kWider>
static void launch_width(const Params& params, const Stream& stream,
                         std::integer_sequence<int, kNarrowest, kWider...>) {
  constexpr std::integer_sequence<int, kNarrowest> kNarrow;
  params.args.groups ? launch_forms<T, Format, Grouping::kAlways>(params, stream, kNarrow)
                     : launch_forms<T, Format, Grouping::kNever>(params, stream, kNarrow);
  launch_forms<T, Format, Grouping::kMaybe>(params, stream,
                                            std::integer_sequence<int, kWider...>{});
}

void launch_packed(const Params& params, const Stream& stream) {
  dispatch_half(params.args.dtype, [&](auto type) {
    dispatch_packed(params.args.format, [&](auto format) {
      launch_width<decltype(type), decltype(format)>(params, stream, PackedWidths{});
    });
  });
}

}  // namespace qk::sm90
