// Hopper's GEMM, from one token to any number.
//
// Blocks are persistent. In each, two warps feed a ring of shared-memory stages through the copy
// engine, and up to three warpgroups multiply. Few tokens are bound by the read of the weights,
// many by the tensor cores, and those between by the traffic from L2; tiling.cpp weighs the
// three.
//
// Every element is one accumulator that takes K in order, 16 at a time, whatever the tile. That is
// what makes a row's bits independent of its batch.
#include <algorithm>

#include "common/launch.cuh"
#include "common/tensor_map.cuh"
#include "gemm/families.h"
#include "gemm/sm90/consumer.cuh"
#include "gemm/sm90/producer.cuh"

namespace qk {
namespace sm90 {
namespace {

constexpr int count_threads(int warpgroups) {
  return warpgroups * kWarpgroupSize + kProducers * kWarpSize;
}

template <int kWidth, Form kForm>
constexpr int kMaxThreads = count_threads(max_warpgroups(kWidth, kForm));

template <class T, int kWidth, Form kForm, class Schedule>
__global__ void __launch_bounds__(kMaxThreads<kWidth, kForm>, 1)
    gemm(const __grid_constant__ Params params) {
  extern __shared__ __align__(kSwizzleAlignment) char shared[];
  const Plan& plan = params.plan;
  const uint32_t base = ptx::shared_address(shared);
  const int warp = warp_uniform(threadIdx.x / kWarpSize);
  if (warp < kWarpgroupWarps && ptx::elect_one()) set_up(params, base, warp);
  // In a cluster, each warp waits only when it needs the barriers.
  plan.cluster > 1 ? ptx::announce_to_cluster() : __syncthreads();
  if constexpr (Schedule::kGrouped) {
    ptx::wait_for_previous_kernel();
    if (!Schedule(params).has_tile()) return ptx::wait_for_cluster();
  }
  const int consumer_warps = plan.warpgroups * kWarpgroupWarps;
  if (warp < consumer_warps) {
    Consumer<T, kWidth, kForm, Schedule>(params, warp / kWarpgroupWarps).run(base);
  } else if (warp == consumer_warps) {
    produce<kForm, Schedule, true>(params, base);
  } else {
    produce<kForm, Schedule, false>(params, base);
  }
}

// Loads past an edge of the matrix bring zeros, and stores there are dropped. A box of several
// chunks sees the columns as [chunks, kChunk], so that it lands one chunk after another.
CUtensorMap tensor_map(const Matrix& matrix, int columns, int box_columns, int box_rows,
                       int box_chunks, bool swizzled) {
  const int inner = box_chunks > 1 ? kChunk : columns;
  const cuuint64_t sizes[] = {cuuint64_t(inner), cuuint64_t(matrix.rows),
                              cuuint64_t(columns / inner)};
  const cuuint64_t strides[] = {cuuint64_t(matrix.stride * 2), kChunkBytes};
  const cuuint32_t box[] = {cuuint32_t(box_columns), cuuint32_t(box_rows), cuuint32_t(box_chunks)};
  return encode_tensor_map(matrix.data, 3, sizes, strides, box, swizzled);
}

template <class T, int kWidth, Form kForm, class Schedule>
void launch_plan(const Params& params, const Stream& stream) {
  const Plan& plan = params.plan;
  const LaunchShape shape{plan.blocks(), count_threads(plan.warpgroups), plan.shared_bytes,
                          plan.cluster};
  launch<gemm<T, kWidth, kForm, Schedule>>(shape, stream, params);
}

template <class T, Form kForm, int... kWidths>
void launch_width(const Params& params, const Stream& stream,
                  std::integer_sequence<int, kWidths...>) {
  ((params.plan.width == kWidths ? launch_plan<T, kWidths, kForm, Bands>(params, stream) : void()),
   ...);
}

template <class T, Form... kForms>
void launch_form(const Params& params, const Stream& stream) {
  ((params.plan.form == kForms ? launch_width<T, kForms>(params, stream, widths<kForms>())
                               : void()),
   ...);
}

}  // namespace
}  // namespace sm90

// Small groups are bound by memory, which the portable kernel reads as fast. The copy engine sees
// a stack as one matrix.
bool sm90_serves(const GemmArgs& args) {
  if (args.format != WeightFormat::kPlain) return false;
  if (!args.groups) return true;
  const int64_t row_bytes = args.b[0].stride * 2, bytes = args.groups.weight_bytes;
  return args.groups.most_tokens == kLargestGroups && bytes % row_bytes == 0 &&
         bytes / row_bytes * args.groups.experts < INT32_MAX / 2;
}

void gemm_sm90(const GemmArgs& args, const Stream& stream) {
  using namespace sm90;
  // The encoder needs a context, which a new thread lacks until the runtime binds one.
  check_cuda(cudaSetDevice(stream.gpu.index), "selecting the GPU");
  Params params{};
  params.args = args;
  const Plan& plan = params.plan = make_plan(args, stream.gpu);
  params.operands[0] =
      tensor_map(args.a, args.k, kChunk, plan.tokens.rows, plan.chunks_per_stage, true);
  params.expert_rows = int(args.groups.weight_bytes / (args.b[0].stride * 2));
  for (int i = 0; i < kMaxWeights; ++i) {
    Matrix stack = args.b[i];
    if (args.groups) stack.rows += int64_t(args.groups.experts - 1) * params.expert_rows;
    // Unused maps are prefetched too, so they repeat a valid one.
    params.operands[1 + i] =
        args.b[i].rows > 0
            ? tensor_map(stack, args.k, kChunk, plan.weights.rows, plan.chunks_per_stage, true)
            : params.operands[i];
  }
  if (plan.slots > 0) {
    const auto piece_map = [&](int wide_rows) {
      const bool flipped = is_flipped(plan.form);
      const int columns = flipped ? wide_rows : plan.group_rows;
      return tensor_map(args.out, args.n, columns, flipped ? plan.group_rows : wide_rows, 1,
                        is_swizzled(columns));
    };
    const int rest = plan.wide_rows % kPieceRows;
    params.short_piece = params.piece = piece_map(std::min(plan.wide_rows, kPieceRows));
    if (plan.wide_rows > kPieceRows && rest > 0) params.short_piece = piece_map(rest);
  }
  if (plan.prefetches_residual) {
    params.residual =
        tensor_map(args.residual, args.n, plan.weights.rows, plan.tokens.rows, 1, false);
  }
  dispatch_half(args.dtype, [&](auto type) {
    using T = decltype(type);
    if (!args.groups) {
      launch_form<T, Form::kUsual, Form::kGated, Form::kFlipped, Form::kGatedFlipped>(params,
                                                                                      stream);
    } else if (args.gated) {
      launch_plan<T, kGroupedWidth / 2, Form::kGatedFlipped, ListedGroups>(params, stream);
    } else {
      launch_plan<T, kGroupedWidth, Form::kFlipped, ListedGroups>(params, stream);
    }
  });
}

}  // namespace qk
