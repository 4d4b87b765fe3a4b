// A warpgroup of Hopper's GEMM: multiplies its rows of the tall operand by the wide one, and
// stores.
#pragma once

#include "common/ptx/wgmma.cuh"
#include "gemm/sm90/schedule.cuh"
#include "gemm/sm90/staging.cuh"

namespace qk::sm90 {

template <class T, int kWidth, Form kForm, class Schedule>
class Consumer {
 public:
  QK_DEVICE Consumer(const Params& params, int warpgroup)
      : params_(params), plan_(params.plan), args_(params.args), warpgroup_(warpgroup) {}

  QK_DEVICE void run(uint32_t base) {
    const uint32_t stages = base + kStagesOffset;
    Ring ring(base, plan_.stages, ptx::wgmma_operand(stages),
              plan_.stage_bytes / ptx::kOperandUnit);
    releases_ = lane() < plan_.cluster;
    to_empty_ = ptx::address_in_block(base, releases_ ? lane() : 0) - base + kEmptyOffset;
    Schedule schedule(params_);
    part_ = locate(schedule.tile());
    ptx::wait_for_cluster();
    ptx::wait_for_previous_kernel();
    for (bool more = true; more;) {
      Out out(args_, part_, thread() / kWarpSize * 16);
      start(out);
      Part next = part_;
      multiply(ring, [&] {
        more = schedule.advance();
        if (more) next = locate(schedule.tile());
      });
      kGated ? Out::apply_swiglu(sums_[0], ups()) : out.add_bias(sums_[0]);
      // The copy engine stores whole tiles, and the rows after a group are another's.
      const bool may_stage = !Schedule::kGrouped || part_.tall_rows == kWgmmaRows;
      if (kWidth > kWidestNarrow && plan_.slots > 0 && may_stage) {
        store_staged<T, kWidth, kFlipped>(params_, stages, warpgroup_, part_, sums_[0]);
      } else if (!kGated && args_.fp32_out) {
        out.template store<float>(sums_[0]);
      } else {
        out.template store<T>(sums_[0]);
      }
      part_ = next;
    }
    if (thread() == 0) ptx::tma_wait_for_sources();
  }

 private:
  static constexpr bool kGated = is_gated(kForm), kFlipped = is_flipped(kForm);
  static constexpr int kTallOperands = kForm == Form::kGated ? 2 : 1;
  static constexpr int kWgmmaWidth = kForm == Form::kGatedFlipped ? 2 * kWidth : kWidth;
  using Out = Epilogue<T, kWidth, kFlipped>;

  static QK_DEVICE int thread() { return threadIdx.x % kWarpgroupSize; }
  static QK_DEVICE int lane() { return threadIdx.x % kWarpSize; }
  QK_DEVICE const float* ups() const {
    return sums_[kTallOperands - 1] + (kWgmmaWidth - kWidth) / 2;
  }

  QK_DEVICE Part locate(const Tile& tile) const {
    const int skipped = warpgroup_ * plan_.group_rows, tokens = tile.tokens;
    return {tile.first_token + (kFlipped ? skipped : 0),
            tile.weights.first_column + (kFlipped ? 0 : skipped),
            min(plan_.group_rows, (kFlipped ? tokens : tile.weights.rows) - skipped),
            min(plan_.wide_rows, kFlipped ? tile.weights.rows : tokens)};
  }

  QK_DEVICE void start(Out& out) {
#pragma unroll
    for (int i = 0; i < kWgmmaWidth / 2; ++i) sums_[0][i] = sums_[kTallOperands - 1][i] = 0;
    if constexpr (!kGated) {
      out.load_bias();
      out.load_residual(sums_[0]);
    }
  }

  // Lane r tells block r that this warp is done with the stage whose `full` barrier this is, if
  // any.
  QK_DEVICE void release(uint32_t full) const {
    ptx::barrier_arrive_if(full != 0 && releases_, full + to_empty_);
  }

  // Rows beyond the tile's hold whatever is there, and their results are never stored.
  QK_DEVICE void multiply_chunk(uint32_t tall, uint32_t matrix_size, uint32_t wide) {
    ptx::wgmma_begin();
#pragma unroll
    for (int k = 0; k < kChunkBytes / ptx::kOperandUnit; k += 16 * sizeof(T) / ptx::kOperandUnit) {
#pragma unroll
      for (int matrix = 0; matrix < kTallOperands; ++matrix) {
        ptx::wgmma<T>(sums_[matrix], tall + matrix * matrix_size + k, wide + k);
      }
    }
    ptx::wgmma_commit();
  }

  // `meanwhile` runs while the tensor cores finish.
  template <class Meanwhile>
  QK_DEVICE void multiply(Ring& ring, Meanwhile meanwhile) {
    // Keeps the tensor cores busy by starting on the next stage before freeing the last.
    constexpr bool kOverlap = kWidth > kWidestNarrow;
    constexpr int kRowSize = kChunkBytes / ptx::kOperandUnit;
    const uint32_t tall_size = warp_uniform(plan_.warpgroups * plan_.group_rows * kRowSize);
    const uint32_t wide_size = warp_uniform(plan_.wide_rows * kRowSize);
    const uint32_t matrix_size = warp_uniform(plan_.chunks_per_stage * tall_size);
    const uint32_t own_rows = warp_uniform(warpgroup_ * plan_.group_rows * kRowSize);
    int left = warp_uniform(plan_.steps);
    uint32_t finishing = 0;  // a stage whose last chunk is still being read
    for (auto& sums : sums_) ptx::pin(sums);
#pragma unroll 1
    do {
      uint32_t tall = ring.data + own_rows, wide = ring.data + kTallOperands * matrix_size;
      const uint32_t end = tall + matrix_size;
      ptx::barrier_wait(ring.full, ring.parity);
#pragma unroll 1
      do {
        multiply_chunk(warp_uniform(tall), matrix_size, warp_uniform(wide));
        tall += tall_size, wide += wide_size;
        if constexpr (kOverlap) {
          ptx::wgmma_wait<1>();
          release(finishing);
          finishing = 0;
        }
      } while (tall != end);
      finishing = ring.full;
      ring.advance();
      if constexpr (!kOverlap) {
        ptx::wgmma_wait<0>();
        release(finishing);
      }
    } while (--left > 0);
    meanwhile();
    ptx::wgmma_wait<0>();
    for (auto& sums : sums_) ptx::pin(sums);
    if constexpr (kOverlap) release(finishing);
  }

  const Params& params_;
  const Plan& plan_;
  const GemmArgs& args_;
  const int warpgroup_;
  uint32_t to_empty_;
  bool releases_;
  Part part_;
  float sums_[kTallOperands][kWgmmaWidth / 2];
};

}  // namespace qk::sm90
