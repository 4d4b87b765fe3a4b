// Hopper's GEMM, from one token to any number.
//
// Blocks are persistent. In each, a few warps feed a ring of shared-memory stages through the copy
// engine, and up to three warpgroups multiply. Few tokens are bound by the read of the weights,
// many by the tensor cores, and those between by the traffic from L2; tiling.cpp weighs the three.
//
// Every element is one accumulator that takes K in order, 16 at a time, whatever the tile. That is
// what makes a row's bits independent of its batch.
#pragma once

#include "common/launch.cuh"
#include "gemm/sm90/consumer.cuh"
#include "gemm/sm90/norm.cuh"
#include "gemm/sm90/producer.cuh"

namespace qk::sm90 {

template <class K>
__global__ void __launch_bounds__(K::kMostThreads, 1) gemm(const __grid_constant__ Params params) {
  extern __shared__ __align__(kSwizzleAlignment) char shared[];
  constexpr int kProducerRegisters = 56;
  constexpr int kConsumerRegisters = K::kMostWarpgroups == 2 ? 224 : 152;
  const Plan& plan = params.plan;
  const uint32_t base = ptx::shared_address(shared);
  const int warp = warp_uniform(threadIdx.x / kWarpSize);
  if (warp < kWarpgroupWarps && ptx::elect_one()) set_up<K>(params, base, warp);
  const int producer = warp - (K::kMayRelay ? plan.consumers() : plan.warpgroups) * kWarpgroupWarps;
  // In a cluster, each warp waits only when it needs the barriers.
  const auto meet = [&] {
    plan.cluster > 1 ? ptx::announce_to_cluster() : ptx::sync_from_anywhere();
  };
  // A small product's time starts with its first request to memory, which should wait for nothing.
  const bool meets_late = !K::kPacked && K::kGrouping == Grouping::kNever && producer >= 0;
  if (!meets_late) meet();
  const Schedule<K::kGrouping> schedule(params);
  if (schedule.is_grouped()) {
    if (!plan.loads_weights_early) ptx::wait_for_previous_kernel();
    if (!schedule.has_tile()) return ptx::wait_for_cluster(), ptx::wait_for_previous_kernel();
  }
  // For all warps, so that its instructions are fetched once.
  const Tile first = schedule.template tile<true>();
  if (producer == 0) prefetch_weights<K>(params, first);
  if (meets_late) meet();
  if (K::normalizes(params) && (producer < 0 || producer >= K::kProducers)) {
    normalize<typename K::T>(params, shared, producer < 0 ? warp : warp - K::kProducers);
    if (producer >= 0) return;
  }
  if (producer < 0) {
    if constexpr (K::kMovesRegisters) ptx::take_registers<kConsumerRegisters>();
    Consumer<K>(params, warp / kWarpgroupWarps).run(shared, first);
  } else {
    if constexpr (K::kMovesRegisters) ptx::give_up_registers<kProducerRegisters>();
    if (producer == 0) {
      produce<K, true>(params, base, first);
    } else if (producer == 1) {
      if (!K::normalizes(params)) return produce<K, false>(params, base, first);
      if (ptx::elect_one()) wait_and_tell_pacer(base);
    } else if constexpr (K::kPacked) {
      producer == 2 ? produce_words<K>(params, base, first) : ptx::wait_for_cluster();
    }
  }
}

template <class K>
void launch_kind(const Params& params, const Stream& stream) {
  const Plan& plan = params.plan;
  const int threads =
      (std::max(plan.consumers() * kWarpgroupWarps, plan.normalizing_warps) + K::kProducers) *
      kWarpSize;
  const dim3 grid(plan.cluster, plan.clusters);
  launch<gemm<K>>({grid, threads, plan.shared_bytes, plan.cluster}, stream, params);
}

// Launches the kernel of the plan's width, if the plan has this form.
template <class T, class Format, Form kForm, Grouping kGrouping, int... kWidths>
void launch_form(const Params& params, const Stream& stream,
                 std::integer_sequence<int, kWidths...>) {
  if (params.plan.form != kForm) return;
  ((params.plan.width == kWidths
        ? launch_kind<Kind<T, Format, kWidths, kForm, kGrouping>>(params, stream)
        : void()),
   ...);
}

// It has a file of its own, to be compiled side by side with the other kernels.
void launch_packed(const Params& params, const Stream& stream);

}  // namespace qk::sm90
