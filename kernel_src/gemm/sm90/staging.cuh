// The way out for a warpgroup's 16-bit results: into slots of shared memory, a piece at a time,
// from where the copy engine stores them while the next tile starts.
#pragma once

#include "common/ptx/wgmma.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/sm90/pipeline.cuh"

namespace qk::sm90 {

// A slot has a row for each token. The copy engine can swizzle those that span all banks.
QK_HOST_DEVICE constexpr bool is_swizzled(int columns) { return columns * 2 == kChunkBytes; }

// Lays out a piece of kRows wide rows, whose accumulators start at `sums`.
template <class K, int kRows>
QK_DEVICE void fill_slot(uint32_t slot, int group_rows, const float* sums) {
  using T = typename K::T;
  constexpr bool kFlipped = K::kFlipped;
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize % kWarpgroupWarps;
  const int columns = kFlipped ? kRows : group_rows;
  const int swizzle = is_swizzled(columns) ? lane % 8 : 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    // In octets, as `wide` is.
    const int tall = K::kPacked ? half * kWarpgroupWarps + warp : warp * 2 + half;
    if (tall * 8 >= group_rows) return;
#pragma unroll
    for (int pair = 0; pair < kRows / 8; pair += 2) {
      const bool has_second = pair + 1 < kRows / 8;
      const float* own = sums + pair * 4 + half * 2;
      const uint32_t first = pack_pair<T>(own[0], own[1]);
      const uint32_t second = has_second ? pack_pair<T>(own[4], own[5]) : first;
      const int wide = pair + (has_second ? lane / 8 % 2 : 0);
      const int token = (kFlipped ? tall : wide) * 8 + lane % 8;
      const int column = ((kFlipped ? wide : tall) ^ swizzle) * 8;
      const uint32_t address = slot + (token * columns + column) * sizeof(T);
      kFlipped ? ptx::store_blocks(address, first, second)
               : ptx::store_blocks_transposed(address, first, second);
    }
  }
}

// Stores the wide rows from kFirst on, starting with slot `next`.
template <class K, int kFirst = 0>
QK_DEVICE void store_pieces(const Params& params, uint32_t slots, int next, int warpgroup,
                            const Part& part, const float* sums) {
  const Plan& plan = params.plan;
  constexpr int kWidth = K::kWidth;
  constexpr bool kFlipped = K::kFlipped;
  const bool leads = threadIdx.x % kWarpgroupSize == 0;
  const bool may_be_in_use = next == 0 && (kFirst > 0 || plan.slots_offset > 0);
  if (may_be_in_use) {
    if (leads) ptx::tma_wait_for_sources();
    ptx::warpgroup_sync(warpgroup);
  }
  constexpr int kEnd = kFirst + kPieceRows < kWidth ? kFirst + kPieceRows : kWidth;
  const uint32_t slot = slots + next * plan.slot_bytes;
  fill_slot<K, kEnd - kFirst>(slot, plan.group_rows, sums + kFirst / 2);
  ptx::publish_to_tma();
  ptx::warpgroup_sync(warpgroup);
  if (leads) {
    const ptx::Corner at{part.first_column + (kFlipped ? kFirst : 0),
                         part.first_token + (kFlipped ? 0 : kFirst), 0};
    ptx::tma_store(kFirst + kPieceRows <= plan.wide_rows ? params.piece : params.short_piece, at,
                   slot);
  }
  if constexpr (kEnd < kWidth) {
    if (kEnd >= part.wide_rows) return;
    next = next + 1 == plan.slots ? 0 : next + 1;
    store_pieces<K, kEnd>(params, slots, next, warpgroup, part, sums);
  }
}

// `stages` is where the first stage starts.
template <class K>
QK_DEVICE void store_staged(const Params& params, uint32_t stages, int warpgroup, const Part& part,
                            const float* sums) {
  const Plan& plan = params.plan;
  // Slots that lie over the stages are free once every warpgroup has multiplied.
  if (plan.slots_offset == 0) ptx::sync_warps(plan.warpgroups * kWarpgroupWarps);
  if (part.tall_rows <= 0 || part.wide_rows <= 0) return;
  const uint32_t slots = stages + plan.slots_offset + warpgroup * plan.slots * plan.slot_bytes;
  store_pieces<K>(params, slots, 0, warpgroup, part, sums);
}

}  // namespace qk::sm90
