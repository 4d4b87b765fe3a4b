// The GPU's attention kernels, among which attention.cu chooses.
#pragma once

#include "attention/attention.h"

namespace qk::attention {

int64_t decode_scratch_bytes(const AttentionArgs& args, const Gpu& gpu);
void decode(const AttentionArgs& args, void* scratch, const Stream& stream);

// Queries that read the same keys. A sequence's queries for one key-value head are numbered by row
// of q, and then by head within the group.
struct alignas(kVectorBytes) QueryTile {
  Sequence sequence;
  int first, count;  // it is empty unless count > 0
};

// What a kernel for many rows is launched with. Its tiles are all valid or empty.
struct Tiling {
  AttentionArgs args;
  Divisor group;
  int size;  // queries of a full tile
  int tile_count;
  QueryTile* tiles;  // for each sequence, from short contexts to long ones
  int* claimed;      // starts at 0

  QK_DEVICE int row_of(const QueryTile& tile, int query) const {
    return tile.sequence.first_row + (tile.first + query) / group;
  }

  // A query past the tile's last has that one's context.
  QK_DEVICE int context_of(const QueryTile& tile, int query) const {
    return tile.sequence.context_of(row_of(tile, min(query, tile.count - 1)));
  }

  QK_DEVICE int longest_context(const QueryTile& tile) const {
    return context_of(tile, tile.count - 1);
  }

  template <class T>
  QK_DEVICE T* head_of(const Heads& heads, const QueryTile& tile, int kv_head, int query) const {
    const int index = tile.first + query, row = index / group;
    return heads.at<T>(tile.sequence.first_row + row, (kv_head - row) * group.value + index);
  }
};

constexpr int kHopperQueries = 128, kPortableQueries = 64, kGeneralQueries = 16;

void prefill_sm90(const Tiling& tiling, const Stream& stream);
void prefill_portable(const Tiling& tiling, const Stream& stream);
void attend_in_general(const Tiling& tiling, const Stream& stream);

// Calls f with the element type, and the head's size as an integral_constant after padding.
template <class F>
void dispatch_head(const AttentionShape& shape, F f) {
  dispatch_half(shape.dtype, [&](auto type) {
    shape.head_dim > kMaxHeadDim / 2 ? f(type, std::integral_constant<int, kMaxHeadDim>{})
                                     : f(type, std::integral_constant<int, kMaxHeadDim / 2>{});
  });
}

}  // namespace qk::attention
