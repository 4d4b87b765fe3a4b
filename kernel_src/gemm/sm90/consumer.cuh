// A warpgroup of Hopper's GEMM: multiplies its rows of the tall operand by the wide one, and
// stores.
#pragma once

#include "common/ptx/wgmma.cuh"
#include "gemm/sm90/packed_chain.cuh"
#include "gemm/sm90/schedule.cuh"
#include "gemm/sm90/staging.cuh"

namespace qk::sm90 {

template <class K>
class Consumer {
 public:
  QK_DEVICE Consumer(const Params& params, int warpgroup)
      : params_(params),
        plan_(params.plan),
        args_(params.args),
        runner_(warpgroup),
        warpgroup_(K::kMayRelay && plan_.has_relay ? 0 : warpgroup) {}

  QK_DEVICE void run(char* shared, const Tile& first) {
    const uint32_t base = ptx::shared_address(shared), stages = base + kStagesOffset;
    Ring ring(base, plan_.stages, ptx::wgmma_operand(stages),
              plan_.stage_bytes / ptx::kOperandUnit);
    const Releaser release(base, plan_.cluster);
    Schedule<K::kGrouping> schedule(params_);
    part_ = locate(first);
    ptx::wait_for_cluster();
    ptx::wait_for_previous_kernel();
    for (bool more = true; more;) {
      Out out(args_, part_, thread() / kWarpSize * (K::kPacked ? 8 : 16));
      start(out);
      Part next = part_;
      const auto find_next = [&] {
        more = schedule.advance();
        if (more) next = locate(schedule.tile());
      };
      if constexpr (K::kPacked) {
        const bool has_sums =
            multiply_packed<K>(params_, base, ring, release, runner_, sums_[0], find_next);
        if (!has_sums) return;
      } else {
        multiply(ring, release, base, find_next);
      }
      kGated ? apply_swiglu() : out.add_bias(sums_[0]);
      // The copy engine stores whole tiles, and the rows after a group are another's.
      const bool may_stage = !schedule.is_grouped() ||
                             (kFlipped ? part_.tall_rows == kWgmmaRows : part_.wide_rows == kWidth);
      if (kWidth > kWidestNarrow && plan_.slots > 0 && may_stage) {
        store_staged<K>(params_, stages, warpgroup_, part_, sums_[0]);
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
  using T = typename K::T;
  static constexpr int kWidth = K::kWidth;
  static constexpr bool kGated = K::kGated, kFlipped = K::kFlipped;
  static constexpr int kTallOperands = K::kForm == Form::kGated && !K::kPacked ? 2 : 1;
  static constexpr int kWgmmaWidth = K::kForm == Form::kGatedFlipped ? 2 * kWidth : kWidth;

  using Out = Epilogue<T, kWidth, kFlipped, 1, K::kPacked ? kPackedRowsApart : 8>;

  static QK_DEVICE int thread() { return threadIdx.x % kWarpgroupSize; }

  QK_DEVICE void apply_swiglu() {
    float* sums = sums_[0];
    if constexpr (K::kPacked) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        if (i % 4 < 2) sums[i] = swiglu(sums[i], sums[i + 2]);
      }
    } else {
      Out::apply_swiglu(sums, sums_[kTallOperands - 1] + (kWgmmaWidth - kWidth) / 2);
    }
  }

  QK_DEVICE Part locate(const Tile& tile) const {
    const int skipped = warpgroup_ * plan_.group_rows, tokens = tile.group.tokens;
    return {tile.group.first_in_out + (kFlipped ? skipped : 0),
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

  // Rows beyond the tile's hold whatever is there, and their results are never stored.
  QK_DEVICE void multiply_chunk(uint32_t tall, uint32_t matrix_size, uint32_t wide) {
    ptx::wgmma_begin();
#pragma unroll
    for (int k = 0; k < kRowSize; k += kStepSize) {
#pragma unroll
      for (int matrix = 0; matrix < kTallOperands; ++matrix) {
        ptx::wgmma<T>(sums_[matrix], tall + matrix * matrix_size + k, wide + k);
      }
    }
    ptx::wgmma_commit();
  }

  // `meanwhile` runs while the tensor cores finish.
  template <class Meanwhile>
  QK_DEVICE void multiply(Ring& ring, const Releaser& release, uint32_t base, Meanwhile meanwhile) {
    // Keeps the tensor cores busy by starting on the next stage before freeing the last.
    constexpr bool kOverlap = kWidth > kWidestNarrow;
    const uint32_t tall_size = warp_uniform(plan_.warpgroups * plan_.group_rows * kRowSize);
    const uint32_t wide_size = warp_uniform(plan_.wide_rows * kRowSize);
    const uint32_t matrix_size = warp_uniform(plan_.chunks_per_stage * tall_size);
    const uint32_t own_rows = warp_uniform(warpgroup_ * plan_.group_rows * kRowSize);
    int left = warp_uniform(plan_.steps);
    uint32_t finishing = 0;  // a stage whose last chunk is still being read
    uint32_t wide = normalized_tokens(plan_, base);
    for (auto& sums : sums_) ptx::pin(sums);
#pragma unroll 1
    do {
      uint32_t tall = ring.data + own_rows;
      if (!K::normalizes(params_)) wide = ring.data + kTallOperands * matrix_size;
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
  const int runner_, warpgroup_;  // the runners of a relay all have the first one's rows
  Part part_;
  float sums_[kTallOperands][kWgmmaWidth / 2];
};

}  // namespace qk::sm90
