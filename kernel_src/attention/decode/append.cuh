// The new token of a decoding step, which a block prepares for itself while the past is loaded.
#pragma once

#include "attention/append.cuh"
#include "attention/decode/work.cuh"

namespace qk::attention::decoding {

// In shared memory: the block's queries, then the key and the value.
template <class T>
class NewToken {
 public:
  static constexpr int kKey = kBlockHeads, kValue = kKey + 1;

  static QK_DEVICE void prefetch_weights(const AppendArgs& args) {
    const int column = threadIdx.x * kVectorLength<T>;
    if (!args.q_weight || column >= args.shape.head_dim) return;
    ptx::prefetch_to_l2(static_cast<const T*>(args.q_weight) + column);
    ptx::prefetch_to_l2(static_cast<const T*>(args.k_weight) + column);
  }

  // For the attending warps. It waits for the kernel before.
  QK_DEVICE void prepare(const AppendArgs& args, const Piece& piece, int kv_head,
                         int first_in_group) {
    const AttentionShape& shape = args.shape;
    const int own = threadIdx.x / kLanesPerHead;
    int index = args.count_heads();
    if (own < kKey && first_in_group + own < shape.group()) {
      index = kv_head * shape.group() + first_in_group + own;
    } else if (own >= kKey && own <= kValue && piece.is_last()) {
      index = shape.q_heads + (own - kKey) * shape.kv_heads + kv_head;
    }
    if (warp_index() <= kValue * kLanesPerHead / kWarpSize) {
      NewHead<T, float> head(args, piece.row, index);
      ptx::wait_for_previous_kernel();
      head.compute();
      head.store(heads_[min(own, kValue)]);
      if (own >= kKey && first_in_group == 0) head.store();
    }
    ptx::sync_warps(kAttendingWarps);
  }

  QK_DEVICE const T* query(int head) const { return heads_[head]; }

  // The loaders left the key's or the value's row of a stage empty. A warp fills in the vectors
  // that it is about to read.
  QK_DEVICE void fill_in(int which, const Tile<T, kMaxHeadDim>& stage, int row, int first_vector,
                         int vectors, int head_dim) const {
    const int vector = first_vector + lane_index(), column = vector * kVectorLength<T>;
    if (lane_index() < vectors && column < head_dim) {
      ptx::store_vector(stage.at(row, vector), Vector<T>::load(heads_[which] + column).word);
    }
    __syncwarp();
  }

 private:
  // With a vector to spare, so that queries start in different banks.
  alignas(kVectorBytes) T heads_[kValue + 1][kMaxHeadDim + kVectorLength<T>];
};

}  // namespace qk::attention::decoding
