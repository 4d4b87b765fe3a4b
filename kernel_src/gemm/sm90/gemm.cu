// Describes a product to Hopper's kernel, and launches the kind that its plan names.
#include <algorithm>

#include "common/tensor_map.cuh"
#include "gemm/families.h"
#include "gemm/sm90/kernel.cuh"

namespace qk {
namespace sm90 {
namespace {

// Loads past an edge of the matrix bring zeros, and stores there are dropped. Given `box_lines`,
// the map sees a row as lines of `box_columns`, so that a box lands one line after another.
CUtensorMap tensor_map(const Matrix& matrix, int columns, int box_columns, int box_rows,
                       int box_lines, bool swizzled) {
  const int inner = box_lines > 0 ? box_columns : columns;
  const cuuint64_t sizes[] = {cuuint64_t(inner), cuuint64_t(matrix.rows),
                              cuuint64_t(columns / inner)};
  const cuuint64_t strides[] = {cuuint64_t(matrix.stride * 2),
                                cuuint64_t(box_lines > 0 ? inner * 2 : kChunkBytes)};
  const cuuint32_t box[] = {cuuint32_t(box_columns), cuuint32_t(box_rows),
                            cuuint32_t(std::max(box_lines, 1))};
  return encode_tensor_map(matrix.data, 3, sizes, strides, box, swizzled ? box_columns * 2 : 0);
}

CUtensorMap operand_map(const Matrix& matrix, int k, int rows, const Plan& plan) {
  return tensor_map(matrix, k, kChunk, rows, plan.chunks_per_stage > 1 ? plan.chunks_per_stage : 0,
                    true);
}

// The copy engine takes codes for 16-bit values.
CUtensorMap codes_map(const Matrix& codes, int k, const Plan& plan) {
  const PackedStage stage(plan.width, plan.weight_bits);
  return tensor_map({codes.data, codes.rows, codes.stride / 2}, k / 16 * plan.weight_bits,
                    stage.line_bytes / 2, plan.weights.rows, stage.lines, true);
}

template <class T, Form... kForms>
void launch_dense(const Params& params, const Stream& stream) {
  (launch_form<T, Plain, kForms, Grouping::kNever>(params, stream, widths<kForms>()), ...);
}

template <class T, Form kForm, int kWidth>
void launch_grouped(const Params& params, const Stream& stream) {
  launch_form<T, Plain, kForm, Grouping::kAlways>(params, stream,
                                                  std::integer_sequence<int, kWidth>{});
}

}  // namespace
}  // namespace sm90

bool sm90_serves(const GemmArgs& args) {
  using namespace sm90;
  const bool packed = args.format != WeightFormat::kPlain;
  if (packed && (args.k % kPackedRound != 0 || args.block_shift < kPackedBlockShift)) return false;
  if (args.norm.weight) {
    return args.m <= kNarrowest && args.k % kChunk == 0 &&
           args.k <= kMostNormalizingWarps / args.m * kWarpSize * kNormVectors * kGemmAlignment;
  }
  if (!args.groups) return true;
  // Groups of middling size are bound by memory, which the portable kernel reads as fast. The copy
  // engine sees a stack as one matrix.
  const int tokens = args.groups.most_tokens;
  const int64_t row_bytes = args.weight_row_bytes(), bytes = args.groups.weight_bytes;
  return (packed || tokens == kSmallestGroups || tokens == kLargestGroups) &&
         bytes % row_bytes == 0 && bytes / row_bytes * args.groups.experts < INT32_MAX / 2;
}

void gemm_sm90(const GemmArgs& args, const Stream& stream) {
  using namespace sm90;
  // The encoder needs a context, which a new thread lacks until the runtime binds one.
  check_cuda(cudaSetDevice(stream.gpu.index), "selecting the GPU");
  Params params{};
  params.args = args;
  Plan& plan = params.plan = make_plan(args, stream.gpu);
  if (args.norm.weight) {
    plan.norm_warps = Divisor(ceil_div(norm::threads_per_row(args.k / kGemmAlignment), kWarpSize));
    plan.normalizing_warps =
        std::max(args.m * plan.norm_warps.value, plan.consumers() * kWarpgroupWarps);
    plan.inverse_k = 1.0f / float(args.k);
  }
  params.operands[0] = operand_map(args.a, args.k, plan.tokens.rows, plan);
  params.expert_rows = int(args.groups.weight_bytes / args.weight_row_bytes());
  for (int i = 0; i < kMaxWeights; ++i) {
    Matrix stack = args.b[i];
    if (args.groups) stack.rows += int64_t(args.groups.experts - 1) * params.expert_rows;
    // Unused maps are prefetched too, so they repeat a valid one.
    params.operands[1 + i] = args.b[i].rows == 0 ? params.operands[i]
                             : plan.is_packed()
                                 ? codes_map(stack, args.k, plan)
                                 : operand_map(stack, args.k, plan.weights.rows, plan);
  }
  if (plan.slots > 0) {
    const auto piece_map = [&](int wide_rows) {
      const bool flipped = is_flipped(plan.form);
      const int columns = flipped ? wide_rows : plan.group_rows;
      return tensor_map(args.out, args.n, columns, flipped ? plan.group_rows : wide_rows, 0,
                        is_swizzled(columns));
    };
    const int rest = plan.wide_rows % kPieceRows;
    params.short_piece = params.piece = piece_map(std::min(plan.wide_rows, kPieceRows));
    if (plan.wide_rows > kPieceRows && rest > 0) params.short_piece = piece_map(rest);
  }
  if (plan.prefetches_residual) {
    params.residual =
        tensor_map(args.residual, args.n, plan.weights.rows, plan.tokens.rows, 0, false);
  }
  if (plan.is_packed()) return launch_packed(params, stream);
  dispatch_half(args.dtype, [&](auto type) {
    using T = decltype(type);
    if (!args.groups) {
      return launch_dense<T, Form::kUsual, Form::kGated, Form::kFlipped, Form::kGatedFlipped>(
          params, stream);
    }
    launch_grouped<T, Form::kUsual, kSmallestGroups>(params, stream);
    launch_grouped<T, Form::kGated, kSmallestGroups>(params, stream);
    launch_grouped<T, Form::kFlipped, kGroupedWidth>(params, stream);
    launch_grouped<T, Form::kGatedFlipped, kGroupedWidth / 2>(params, stream);
  });
}

}  // namespace qk
