// Hopper's GEMM, from one token to any number.
//
// Blocks are persistent. In each, two warps feed a ring of shared-memory stages through the copy
// engine, and up to three warpgroups multiply. Few tokens are bound by the read of the weights,
// many by the tensor cores, and those between by the traffic from L2; sm90_plan.cpp weighs the
// three.
//
// Every element is one accumulator that takes K in order, 16 at a time, whatever the tile. That is
// what makes a row's bits independent of its batch.
#include <cudaTypedefs.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "common/launch.cuh"
#include "gemm/sm90_consumer.cuh"
#include "gemm/sm90_producer.cuh"

namespace qk {
namespace sm90 {
namespace {

constexpr int count_threads(int warpgroups) {
  return warpgroups * kWarpgroupSize + kProducers * kWarpSize;
}

template <int kWidth, Form kForm>
constexpr int kMaxThreads = count_threads(max_warpgroups(kWidth, kForm));

template <class T, int kWidth, Form kForm>
__global__ void __launch_bounds__(kMaxThreads<kWidth, kForm>, 1)
    gemm(const __grid_constant__ Params params) {
  extern __shared__ __align__(kSwizzleAlignment) char shared[];
  const Plan& plan = params.plan;
  const uint32_t base = ptx::shared_address(shared);
  const int consumer_warps = plan.warpgroups * kWarpgroupSize / kWarpSize;
  if (threadIdx.x < plan.stages) {
    const uint32_t full = base + threadIdx.x * kBarrierBytes;
    ptx::barrier_init(full, kProducers);
    ptx::barrier_init(full + kEmptyOffset, plan.cluster() * consumer_warps);
    ptx::publish_barrier_init();
  }
  __syncthreads();
  ptx::announce_to_cluster();
  ptx::wait_for_cluster();

  const int warp = warp_uniform(threadIdx.x / kWarpSize);
  if (warp < consumer_warps) {
    Consumer<T, kWidth, kForm>(params, warp * kWarpSize / kWarpgroupSize).run(base);
  } else if (warp == consumer_warps) {
    produce<kForm, true>(params, base);
  } else {
    produce<kForm, false>(params, base);
  }
  // No block may leave while another can still signal its barriers.
  ptx::announce_to_cluster();
  ptx::wait_for_cluster();
}

// From the runtime, because kernel-builder does not link the driver's library.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                              cudaEnableDefault),
             "looking up cuTensorMapEncodeTiled");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

// Loads past an edge of the matrix bring zeros, and stores there are dropped. A box of several
// chunks sees the columns as [chunks, kChunk], so that it lands one chunk after another.
CUtensorMap tensor_map(const Matrix& matrix, int columns, int box_columns, int box_rows,
                       int box_chunks, bool swizzled) {
  static const auto encode = find_encoder();
  const int inner = box_chunks > 1 ? kChunk : columns;
  const cuuint64_t sizes[] = {cuuint64_t(inner), cuuint64_t(matrix.rows),
                              cuuint64_t(columns / inner)};
  const cuuint64_t strides[] = {cuuint64_t(matrix.stride * 2), kChunkBytes};
  const cuuint32_t box[] = {cuuint32_t(box_columns), cuuint32_t(box_rows), cuuint32_t(box_chunks)};
  const cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, matrix.data, sizes, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE,
             swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled failed with error " + std::to_string(status));
  }
  return map;
}

template <class T, Form kForm, int... kWidths>
void launch_width(const Params& params, const Stream& stream,
                  std::integer_sequence<int, kWidths...>) {
  const Plan& plan = params.plan;
  const LaunchShape shape{plan.clusters * plan.cluster(), count_threads(plan.warpgroups),
                          plan.shared_bytes, plan.cluster()};
  ((plan.width == kWidths ? launch<gemm<T, kWidths, kForm>>(shape, stream, params) : void()), ...);
}

template <class T, Form... kForms>
void launch_form(const Params& params, const Stream& stream) {
  ((params.plan.form == kForms ? launch_width<T, kForms>(params, stream, widths<kForms>())
                               : void()),
   ...);
}

}  // namespace
}  // namespace sm90

void gemm_sm90(const GemmArgs& args, const Stream& stream) {
  using namespace sm90;
  // The encoder needs a context, which a new thread lacks until the runtime binds one.
  check_cuda(cudaSetDevice(stream.gpu.index), "selecting the GPU");
  Params params{};
  params.args = args;
  const Plan& plan = params.plan = make_plan(args, stream.gpu);
  params.a = tensor_map(args.a, args.k, kChunk, plan.tokens.rows, plan.chunks_per_stage, true);
  for (int i = 0; i < kMaxWeights && args.b[i].rows > 0; ++i) {
    params.b[i] =
        tensor_map(args.b[i], args.k, kChunk, plan.weights.rows, plan.chunks_per_stage, true);
  }
  if (plan.staged) {
    const int wide = std::min(staged_width(plan.width), plan.wide_rows());
    params.out =
        plan.form == Form::kFlipped
            ? tensor_map(args.out, args.n, wide, plan.group_rows, 1, false)
            : tensor_map(args.out, args.n, plan.group_rows, wide, 1, plan.group_rows == kWgmmaRows);
  }
  dispatch_half(args.dtype, [&](auto type) {
    launch_form<decltype(type), Form::kUsual, Form::kGated, Form::kFlipped>(params, stream);
  });
}

}  // namespace qk
