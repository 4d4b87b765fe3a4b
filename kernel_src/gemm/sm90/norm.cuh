// RMSNorm of a few tokens by each block that will multiply them, into wgmma's wide operand.
#pragma once

#include "gemm/sm90/pipeline.cuh"
#include "rmsnorm/order.cuh"

namespace qk::sm90 {

// This warp does the work of rmsnorm's warp number `index`, counted through the rows. Latency
// bounds the speed, so all that needs no token comes before the wait.
template <class T>
QK_DEVICE void normalize(const Params& params, char* shared, int index) {
  constexpr int kLength = kVectorLength<T>, kVectors = kNormVectors;
  const Plan& plan = params.plan;
  const GemmArgs& args = params.args;
  const int row = index / plan.norm_warps, warps = plan.norm_warps.value;
  float* sums = reinterpret_cast<float*>(shared + kBarriersEnd);
  if (!plan.loads_weights_early) ptx::wait_for_previous_kernel();
  bool exists[kVectors];
  Vector<T> x[kVectors] = {}, weights[kVectors] = {};
  const T* sources[kVectors];
  T *targets[kVectors], *copies[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    const unsigned column = ((index + (v - row) * warps) * kWarpSize + lane_index()) * kLength;
    const int offset = (column / kChunk * args.m + row) * kChunkBytes + column % kChunk * sizeof(T);
    exists[v] = row < args.m && column < args.k;
    sources[v] = args.a.at<T>(row, column), copies[v] = args.norm.out.at<T>(row, column);
    targets[v] = reinterpret_cast<T*>(shared + kStagesOffset + plan.normalized_offset +
                                      ptx::swizzled<kChunkBytes>(offset));
    if (exists[v]) weights[v] = Vector<T>::load(static_cast<const T*>(args.norm.weight) + column);
  }
  ptx::wait_for_previous_kernel();
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (exists[v]) x[v] = Vector<T>::load(sources[v]);
  }
  const float sum = warp_sum(norm::add_squares(norm::add_squares(0.0f, x[0]), x[1]));
  if (lane_index() == 0) sums[index] = sum;
  ptx::sync_warps(plan.normalizing_warps);
  const float total = norm::sum_of_warps(sums + row * warps, row < args.m ? warps : 0);
  const float scale = norm::scale_of(total, plan.inverse_k, args.norm.eps);
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (!exists[v]) break;
    const Vector<T> normed = norm::scaled(x[v], scale, weights[v]);
    normed.store(targets[v]);
    if (blockIdx.y == 0 && args.norm.out.data) normed.store(copies[v]);
  }
  ptx::publish_to_tma();
  ptx::sync_warps(plan.normalizing_warps);
}

}  // namespace qk::sm90
