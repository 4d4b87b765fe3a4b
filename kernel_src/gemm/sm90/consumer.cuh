// A warpgroup of Hopper's GEMM: multiplies its rows of the tall operand by the wide one, and
// stores.
#pragma once

#include "common/ptx/wgmma.cuh"
#include "gemm/sm90/staging.cuh"

namespace qk::sm90 {

// A thread's accumulators are two tall rows, eight apart, by two neighbouring wide rows in each
// octet of them.
template <class T, int kWidth, Form kForm>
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
      start();
      Part next = part_;
      multiply(ring, [&] {
        more = schedule.advance();
        if (more) next = locate(schedule.tile());
      });
      finish();
      if (kWidth > kWidestNarrow && plan_.slots > 0) {
        store_staged<T, kWidth, kFlipped>(params_, stages, warpgroup_, part_, sums_[0]);
      } else if (!kGated && args_.fp32_out) {
        for_each_element<float>(args_.out, [](float* out, float& sum) { *out = sum; });
      } else {
        for_each_element<T>(args_.out, [](T* out, float& sum) { *out = from_float<T>(sum); });
      }
      part_ = next;
    }
    if (thread() == 0) ptx::tma_wait_for_sources();
  }

 private:
  static constexpr bool kGated = kForm == Form::kGated, kFlipped = kForm == Form::kFlipped;

  static QK_DEVICE int thread() { return threadIdx.x % kWarpgroupSize; }
  static QK_DEVICE int lane() { return threadIdx.x % kWarpSize; }
  static QK_DEVICE int tall_row(int half) {
    return thread() / kWarpSize * 16 + lane() / 4 + half * 8;
  }
  static QK_DEVICE int wide_row() { return lane() % 4 * 2; }

  QK_DEVICE Part locate(const Tile& tile) const {
    const int skipped = warpgroup_ * plan_.group_rows, tokens = args_.m - tile.first_token;
    return {tile.first_token + (kFlipped ? skipped : 0),
            tile.weights.first_column + (kFlipped ? 0 : skipped),
            min(plan_.group_rows, (kFlipped ? tokens : tile.weights.rows) - skipped),
            min(plan_.wide_rows, kFlipped ? tile.weights.rows : tokens)};
  }

  // Calls f(address in `matrix`, accumulator) for this thread's elements that exist.
  template <class E, class F>
  QK_DEVICE void for_each_element(const Matrix& matrix, F f) {
    const int64_t tall_stride = kFlipped ? matrix.stride : 1,
                  wide_stride = kFlipped ? 1 : matrix.stride;
    E* address = matrix.at<E>(part_.first_token, part_.first_column) + tall_row(0) * tall_stride +
                 wide_row() * wide_stride;
    const int wide_rows = part_.wide_rows - wide_row();
#pragma unroll
    for (int octet = 0; octet < kWidth / 8; ++octet, address += 8 * wide_stride) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (octet * 8 + i % 2 < wide_rows && tall_row(i / 2) < part_.tall_rows) {
          f(address + i % 2 * wide_stride + i / 2 * 8 * tall_stride, sums_[0][octet * 4 + i]);
        }
      }
    }
  }

  // The residual is the sum's first term, so that its load overlaps the first copies.
  QK_DEVICE void start() {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) sums_[0][i] = sums_[kGated][i] = 0;
    if (!kGated && args_.residual.data) {
      for_each_element<T>(args_.residual, [](T* in, float& sum) { sum = to_float(*in); });
    }
    if (kForm == Form::kUsual && args_.bias) {
      for (int half = 0; half < 2; ++half) {
        const bool exists = tall_row(half) < part_.tall_rows;
        bias_[half] = exists ? load_bias<T>(args_, part_.first_column + tall_row(half)) : 0.0f;
      }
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
      for (int matrix = 0; matrix <= kGated; ++matrix) {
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
      uint32_t tall = ring.data + own_rows, wide = ring.data + (1 + kGated) * matrix_size;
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

  QK_DEVICE void finish() {
    if constexpr (kGated) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) sums_[0][i] = swiglu(sums_[0][i], sums_[1][i]);
    } else if (args_.bias) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        const int column = min(part_.first_column + i / 4 * 8 + wide_row() + i % 2, args_.n - 1);
        sums_[0][i] += kFlipped ? load_bias<T>(args_, column) : bias_[i / 2 % 2];
      }
    }
  }

  const Params& params_;
  const Plan& plan_;
  const GemmArgs& args_;
  const int warpgroup_;
  uint32_t to_empty_;
  bool releases_;
  Part part_;
  float bias_[2] = {};
  float sums_[1 + kGated][kWidth / 2];
};

}  // namespace qk::sm90
