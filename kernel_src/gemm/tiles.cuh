// How the GPU kernels cut the weights into tiles.
#pragma once

#include "gemm/gemm.h"

namespace qk {

// Where a tile starts that would start at `first`. One that would reach past the end moves back to
// be whole, because Hopper's copy engine is slow on rows that do not exist. So some elements are
// stored twice, with the same bits.
QK_DEVICE int move_inside(int first, int tile_rows, int rows) {
  return min(first, max(rows - tile_rows, 0));
}

// No tile spans two projections.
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
      if (first_row < rows || first_column + rows >= args.n) break;
      first_row -= (rows + tile_rows.value - 1) / tile_rows * tile_rows.value;
      first_column += rows;
      rows = int(args.b[next].rows);
      projection = next;
    }
    first_row = move_inside(first_row, tile_rows.value, rows);
    first_column += first_row;
    rows -= first_row;
  }
};

struct Tile {
  WeightTile weights;
  Group group;
};

}  // namespace qk
