// Rows of heads in shared memory: copying them there from the cache, and multiplying by them.
#pragma once

#include "attention/order.cuh"
#include "common/ptx/copy.cuh"
#include "common/ptx/mma.cuh"

namespace qk::attention {

// Eight neighbouring tokens, which lie in one page.
struct Octet {
  int64_t page;
  int slot;
  int tokens;  // that exist
};

// Tokens from `end` on do not exist. The page may be outside the cache.
QK_DEVICE Octet find_octet(const Batch& batch, const Sequence& sequence, int first, int end) {
  if (first >= end) return {};
  return {batch.page_of(sequence, first), batch.slot_of(sequence, first), min(end - first, kOctet)};
}

// Rows of kDim values, padded with zeros. A row's vectors are permuted, so that a column of eight
// rows lies in different banks.
template <class T, int kDim>
struct Tile {
  static constexpr int kLength = kVectorLength<T>, kVectors = kDim / kLength;
  static constexpr int kRowBytes = kDim * sizeof(T), kBytes = kTile * kRowBytes;

  uint32_t base;

  static QK_DEVICE int offset_of(int row, int vector) {
    return row * kRowBytes + (vector ^ row % 8) * kVectorBytes;
  }

  QK_DEVICE uint32_t at(int row, int vector) const { return base + offset_of(row, vector); }

  // Starts to copy one column of vectors of the tile's octet `index`, whose first head is at
  // `source`.
  QK_DEVICE void copy(int index, int vector, const T* source, int64_t slot_stride, int tokens,
                      int head_dim) const {
    const auto copy_rows = [&](int64_t stride, int rows) {
#pragma unroll
      for (int row = 0; row < kOctet; ++row) {
        ptx::copy_async(at(row, vector) + index * kOctet * kRowBytes,
                        source + vector * kLength + row * stride, row < rows);
      }
    };
    const int rows = vector * kLength < head_dim ? tokens : 0;
    // With constants, it takes a third of the instructions.
    rows == kOctet&& slot_stride == kDim ? copy_rows(kDim, kOctet) : copy_rows(slot_stride, rows);
  }

  // The 16 x 16 square at these steps, in the order of mma's first operand.
  QK_DEVICE uint32_t square(int row_step, int column_step) const {
    return at(lane_index() % 16, column_step * 2 + lane_index() / 16) +
           row_step * kStep * kRowBytes;
  }

  // Of a tile of keys: sets a step's scores.
  QK_DEVICE void score(float* scores, const uint32_t (&queries)[kDim / kStep][4], int step) const {
#pragma unroll
    for (int i = 0; i < kStepElements; ++i) scores[i] = 0;
#pragma unroll
    for (int dims = 0; dims < kDim / kStep; ++dims) {
      uint32_t keys[4];
      ptx::load_blocks(keys, square(step, dims));
      multiply(scores, queries[dims], keys[0], keys[2]);
      multiply(scores + 4, queries[dims], keys[1], keys[3]);
    }
  }

  // Of a tile of values: adds a step's weighted values to the sums of 16 columns.
  QK_DEVICE void add_values(float* sums, const uint32_t (&weights)[4], int step, int dims) const {
    uint32_t values[4];
    ptx::load_blocks_transposed(values, square(step, dims));
    multiply(sums, weights, values[0], values[1]);
    multiply(sums + 4, weights, values[2], values[3]);
  }

 private:
  static QK_DEVICE void multiply(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    ptx::mma<T>(*reinterpret_cast<float (*)[4]>(d), a[0], a[1], a[2], a[3], b0, b1);
  }
};

}  // namespace qk::attention
