// How a team reads a row of scores.
//
// The row is cut into up to 128 pieces, which the team's warps take in turn. One lane's share of a
// piece is a group. The first pass notes each group's best score in a table, and later passes read
// only the groups that can hold what they are looking for.
#pragma once

#include "common/ptx/math.cuh"
#include "common/vector.cuh"
#include "sampling/order.h"
#include "sampling/team.cuh"

namespace qk::sampling {

constexpr int kPiecesPerWarp = 8;  // at most, when a block is on its own
constexpr int kMaxPieces = kPiecesPerWarp * kWarps;

// For a lane that has nothing to read while others of its warp have.
constexpr int kNoPiece = -1;

// The ordinal of each group's best score, or of some other maximum over its tokens.
using GroupTable = uint32_t[kMaxPieces][kWarpSize];

// For a step that a pass has no use for.
struct Ignore {
  template <class... Arguments>
  QK_DEVICE void operator()(Arguments...) const {}
};

// Groups are counted from the row's first aligned vector. With kFixedGroups they are counted from
// its start, so that they are the same wherever it lies, and an unaligned row is slower to read.
template <class T, bool kFixedGroups = false>
class Row {
 public:
  static constexpr int kLength = kVectorLength<T>;
  // Vectors that a thread has in flight. Up to 160K tokens, they are the whole of a group.
  static constexpr int kRound = 40 / kLength;

  static int vectors_per_piece(int vocabulary) {
    return round_up(ceil_div(vocabulary, kLength * kMaxPieces), kRound * kWarpSize);
  }

  static int count_pieces(int vocabulary) {
    return ceil_div(vocabulary, kLength * vectors_per_piece(vocabulary));
  }

  QK_DEVICE Row(const T* scores, int vocabulary, int pieces, int piece_vectors)
      : scores_(scores), vocabulary_(vocabulary), pieces_(pieces), piece_vectors_(piece_vectors) {
    head_ = kFixedGroups ? 0 : min(vocabulary, scores_before_alignment());
    vectors_ = unsigned(vocabulary - head_) / kLength;
  }

  QK_DEVICE Row<T, true> with_fixed_groups() const {
    return {scores_, vocabulary_, pieces_, piece_vectors_};
  }

  QK_DEVICE float operator[](uint32_t id) const {
    __builtin_assume(__isGlobal(scores_));
    return to_float(scores_[id]);
  }

  // Brings what this warp reads first to L2.
  QK_DEVICE void prefetch(const Team& team) const {
    const int first = first_piece(team) * piece_vectors_,
              count = min(kRound * kWarpSize, vectors_ - first);
    if (lane() == 0 && count > 0)
      ptx::prefetch_range_to_l2(scores_ + head_ + first * kLength, count * kVectorBytes);
  }

  static QK_DEVICE int first_piece(const Team& team) { return warp() * team.size + team.rank; }

  // A piece's ids lie between these, which allow for any alignment.
  QK_DEVICE uint32_t first_id(int piece) const {
    return max(piece * piece_vectors_ - 1, 0) * kLength;
  }
  QK_DEVICE uint32_t end_id(int piece) const {
    return ((piece + 1) * piece_vectors_ + 1) * kLength;
  }

  QK_DEVICE int group_length() const { return piece_vectors_ / kWarpSize * kLength; }

  // The first pass: calls f(score, id) on every token and note(piece, extremes) on every group.
  // Where f returns true, again(score, id) follows a little later: rare work goes there, so that f
  // needs no branch. Before f gets some tokens, preview(score) gets the best of them, or NaN.
  template <class Note, class F, class Again = Ignore, class Preview = Ignore>
  QK_DEVICE void scan(const Team& team, Note note, F f, Again again = {},
                      Preview preview = {}) const {
#pragma unroll 1
    for (int piece = first_piece(team); piece < pieces_; piece += team.size * kWarps) {
      float best = -INFINITY, worst = INFINITY;
      read_group(
          piece,
          [&](float score, uint32_t id) {
            best = ptx::max_or_nan(best, score);
            worst = fminf(worst, score);
            return picks(f, score, id);
          },
          again, preview);
      note(piece, Extremes{ordinal_of(best), ordinal_of(worst)});
    }
  }

  // For a block on its own: calls f(piece) for each of this warp's pieces.
  template <class F>
  QK_DEVICE void for_each_piece(F f) const {
#pragma unroll
    for (int i = 0; i < kPiecesPerWarp; ++i) {
      if (const int piece = warp() + i * kWarps; piece < pieces_) f(piece);
    }
  }

  // A key that this lane's group is sure to reach.
  QK_DEVICE Key least_best_key(const GroupTable& table, int piece) const {
    return make_key(table[piece][lane()], min(end_id(piece), uint32_t(vocabulary_)));
  }

  // A later pass: calls visit(piece) for at least the groups that hold a key of `floor` or more,
  // until it returns false. All lanes of a warp call it together, some perhaps with kNoPiece.
  // Passes that alternate `backwards` start where L2 still holds the row.
  template <class Visit>
  QK_DEVICE void for_groups_from(const Team& team, const GroupTable& table, Key floor,
                                 bool backwards, Visit visit) const {
    const int first = first_piece(team), step = team.size * kWarps;
    unsigned wanted = 0;
#pragma unroll
    for (int i = 0; i < kPiecesPerWarp; ++i) {
      const int piece = first + i * step;
      if (piece < pieces_ && table[piece][lane()] >= uint32_t(floor >> 32)) wanted |= 1 << i;
    }
    // With few groups wanted each lane goes straight to its own. With many, lanes that keep in
    // step read whole cache lines.
    const bool dense = __reduce_add_sync(kAllLanes, __popc(wanted)) > 2 * kWarpSize;
    if (dense) wanted = __reduce_or_sync(kAllLanes, wanted);
#pragma unroll 1
    while (__any_sync(kAllLanes, wanted)) {
      int piece = kNoPiece;
      if (wanted) {
        const int i = backwards ? 31 - __clz(wanted) : __ffs(wanted) - 1;
        wanted ^= 1 << i;
        piece = first + i * step;
        if (make_key(table[piece][lane()], first_id(piece)) < floor) piece = kNoPiece;
      }
      if (__any_sync(kAllLanes, piece != kNoPiece) && !visit(piece)) return;
    }
  }

  // A later pass for a block on its own that wants few groups, which it first lists in `wanted` so
  // that all its threads share the reading. Calls f and `again` as `scan` does, except that `again`
  // also gets a few tokens that f did not pick. `count` must start at zero.
  template <class F, class Again>
  QK_DEVICE void for_few_from(const GroupTable& table, Key floor, uint16_t* wanted, int& count, F f,
                              Again again) const {
    unsigned own = 0;
#pragma unroll
    for (int i = 0; i < kPiecesPerWarp; ++i) {
      const int piece = warp() + i * kWarps;
      if (piece < pieces_ && make_key(table[piece][lane()], first_id(piece)) >= floor)
        own |= 1 << i;
    }
    if (own) {
      for (int slot = atomicAdd(&count, __popc(own)); own; own &= own - 1) {
        wanted[slot++] = (__ffs(own) - 1) * kThreads + threadIdx.x;
      }
    }
    __syncthreads();

    __builtin_assume(__isGlobal(scores_));
    constexpr int kInFlight = 16 / kLength;
    const unsigned items = count * kRound;
#pragma unroll 1
    for (int round = 0; round < piece_vectors_; round += kRound * kWarpSize) {
      const auto vector_of = [&](unsigned item) -> int {
        const unsigned group = wanted[item / kRound];
        return group / kWarpSize * piece_vectors_ + round + item % kRound * kWarpSize +
               group % kWarpSize;
      };
#pragma unroll 1
      for (unsigned first = threadIdx.x; __any_sync(kAllLanes, first < items);
           first += kInFlight * kThreads) {
        Vector<T> loaded[kInFlight] = {};
        uint32_t ids[kInFlight] = {};
        unsigned present = 0, marked = 0;
#pragma unroll
        for (int j = 0; j < kInFlight; ++j) {
          const int vector =
              first + j * kThreads < items ? vector_of(first + j * kThreads) : vectors_;
          if (vector >= vectors_) continue;
          ids[j] = head_ + vector * kLength;
          loaded[j] = Vector<T>::load(scores_ + head_ + vector * kLength);
          present |= ((1 << kLength) - 1) << j * kLength;
        }
#pragma unroll
        for (int i = 0; i < kInFlight * kLength; ++i)
          marked |= unsigned(f(loaded[i / kLength][i % kLength], ids[i / kLength] + i % kLength))
                    << i;
        for (marked &= present; __any_sync(kAllLanes, marked); marked &= marked - 1) {
          if (!marked) continue;
          const unsigned bit = __ffs(marked) - 1;
          again(select<0, kInFlight * kLength>(loaded, bit),
                head_ + vector_of(first + bit / kLength * kThreads) * kLength + bit % kLength);
        }
      }
    }
    if (warp() == 0 && unaligned_id() < vocabulary_) again((*this)[unaligned_id()], unaligned_id());
  }

  // Calls f, `again` and `preview` on a group, as `scan` does. For all lanes of a warp, each with
  // its own piece or kNoPiece. Every loop runs the same number of times in all lanes: a warp that
  // splits in one may stay split, at half speed.
  template <class F, class Again = Ignore, class Preview = Ignore>
  QK_DEVICE void read_group(int piece, F f, Again again = {}, Preview preview = {}) const {
    __builtin_assume(__isGlobal(scores_));
    const int end = piece == kNoPiece ? 0 : vectors_,
              start = max(piece, 0) * piece_vectors_ + lane();
#pragma unroll 1
    for (int round = 0; round < piece_vectors_; round += kRound * kWarpSize) {
      const int first = start + round;
      const uint32_t id = head_ + first * kLength;
      Vector<T> loaded[kRound] = {};  // left undefined, they would be live in the whole kernel
      const auto load_with = [&](auto load) {
#pragma unroll
        for (int r = 0; r < kRound; ++r) {
          if (first + r * kWarpSize < end) loaded[r] = load(scores_ + id + r * kWarpSize * kLength);
        }
      };
      if (kFixedGroups && scores_before_alignment() > 0) {
        load_with(
            [](const T* at) { return Vector<T>::of([&](int i) { return to_float(at[i]); }); });
      } else {
        load_with([](const T* at) { return Vector<T>::load(at); });
      }
      float best = -INFINITY;
#pragma unroll
      for (int r = 0; r < kRound; ++r) {
        if (first + r * kWarpSize < end) best = ptx::max_or_nan(best, best_of(loaded[r]));
      }
      preview(best);
      uint64_t marked = 0;
#pragma unroll
      for (int r = 0; r < kRound; ++r) {
        if (first + r * kWarpSize >= end) break;
#pragma unroll
        for (int i = 0; i < kLength; ++i) {
          if (picks(f, loaded[r][i], id + r * kWarpSize * kLength + i))
            marked |= uint64_t(1) << (r * kLength + i);
        }
      }
      for (; __any_sync(kAllLanes, marked != 0); marked &= marked - 1) {
        const unsigned bit = __ffsll(marked) - 1;
        const float score = select<0, kRound * kLength>(loaded, bit);
        if (marked) again(score, id + bit / kLength * kWarpSize * kLength + bit % kLength);
      }
    }
    if (unaligned_id() < vocabulary_ && piece == (lane() < head_ ? 0 : pieces_ - 1)) {
      const float score = (*this)[unaligned_id()];
      preview(score);
      if (picks(f, score, unaligned_id())) again(score, unaligned_id());
    }
  }

  // A few neighbouring tokens for each thread, which over a block are spread along the row.
  struct Few {
    static constexpr int kCount = 4;
    float scores[kCount];
    int ids[kCount];
  };

  QK_DEVICE Few read_few() const {
    Few few;
#pragma unroll
    for (int i = 0; i < Few::kCount; ++i) {
      few.ids[i] = min(int(threadIdx.x) * (vocabulary_ / kThreads) + i, vocabulary_ - 1);
      few.scores[i] = (*this)[few.ids[i]];
    }
    return few;
  }

 private:
  QK_DEVICE int scores_before_alignment() const {
    return -unsigned(reinterpret_cast<uintptr_t>(scores_) / sizeof(T)) % kLength;
  }

  // An f that returns nothing picks no token.
  template <class F>
  static QK_DEVICE bool picks(F& f, float score, uint32_t id) {
    if constexpr (std::is_void_v<decltype(f(score, id))>) {
      return f(score, id), false;
    } else {
      return f(score, id);
    }
  }

  static QK_DEVICE float best_of(const Vector<T>& vector) {
    float best = vector[0];
#pragma unroll
    for (int i = 1; i < kLength; ++i) best = ptx::max_or_nan(best, vector[i]);
    return best;
  }

  // The scores before and after the aligned vectors go to a lane each, of the first and last piece.
  QK_DEVICE int unaligned_id() const {
    return lane() < head_ ? lane() : lane() + vectors_ * kLength;
  }

  // Score `index` of `loaded`, by a tree of selections: registers cannot be indexed, and reading it
  // again would wait behind the whole stream.
  template <int kFirst, int kEnd, int kBit = 32>
  static QK_DEVICE float select(const Vector<T>* loaded, unsigned index) {
    if constexpr (kBit == 0) {
      return loaded[kFirst / kLength][kFirst % kLength];
    } else if constexpr (kFirst + kBit >= kEnd) {
      return select<kFirst, kEnd, kBit / 2>(loaded, index);
    } else {
      const float low = select<kFirst, kEnd, kBit / 2>(loaded, index);
      const float high = select<kFirst + kBit, kEnd, kBit / 2>(loaded, index);
      return index & kBit ? high : low;
    }
  }

  const T* scores_;
  int vocabulary_, pieces_, piece_vectors_;
  int head_, vectors_;
};

}  // namespace qk::sampling
