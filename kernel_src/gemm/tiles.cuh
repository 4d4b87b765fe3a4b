// How the GPU kernels cut the weights into tiles.
#pragma once

#include "gemm/gemm.h"

namespace qk {

// No tile spans two projections. Where another follows, a projection's last tile moves back to be
// whole if it can, so some elements are stored twice, with the same bits. A tile past the last one
// has no rows.
struct WeightTile {
  int projection = 0;
  int first_row;
  int first_column = 0;  // in `out`
  int rows;              // of the projection from first_row on, which may be more than a tile

  QK_DEVICE WeightTile(const GemmArgs& args, int index, const Divisor& tile_rows) {
    first_row = index * tile_rows.value;
    rows = int(args.b[0].rows);
#pragma unroll
    for (int next = 1; next < kMaxWeights; ++next) {
      if (first_column + rows >= args.n) break;
      if (first_row < rows) {
        first_row = min(first_row, max(rows - tile_rows.value, 0));
        break;
      }
      first_row -= (rows + tile_rows.value - 1) / tile_rows * tile_rows.value;
      first_column += rows;
      rows = int(args.b[next].rows);
      projection = next;
    }
    first_column += first_row;
    rows -= first_row;
  }
};

}  // namespace qk
