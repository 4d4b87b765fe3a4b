// Where the queries, keys and values of a batch of sequences lie.
#pragma once

#include "common/indices.h"

namespace qk {

// [tokens, heads, head_dim], or a cache's [pages, heads, page_size, head_dim]. Each head's values
// are dense.
struct Heads {
  void* data;
  int64_t outer_stride, head_stride, slot_stride;

  template <class T>
  QK_HOST_DEVICE T* at(int64_t outer, int head, int64_t slot = 0) const {
    return static_cast<T*>(data) + outer * outer_stride + head * head_stride + slot * slot_stride;
  }
};

struct Cache {
  Heads keys, values;
  // A pool of several allocations numbers its pages by their distance from one of them.
  int64_t first_page, end_page;
  int page_size;

  QK_HOST_DEVICE bool has_page(int64_t page) const { return first_page <= page && page < end_page; }
};

// Its queries are the last of its tokens.
struct Sequence {
  int index;
  int first_row, rows;  // of q. It has none if its bounds are not inside q.
  int start;            // the slot of its first token
  int length;           // 0 unless its tokens fit its pages, and are as many as its rows or more

  QK_HOST_DEVICE bool is_valid() const { return length > 0; }

  // How many tokens a row of q attends to.
  QK_HOST_DEVICE int context_of(int row) const { return length - (first_row + rows - 1 - row); }
};

struct Batch {
  int size;
  int rows;      // of q
  int capacity;  // in tokens, of one sequence
  Divisor page_size;
  Indices ends;
  Indices starts;        // optional, and only without a table
  Indices query_starts;  // without them, sequence b has row b
  Indices page_table;    // without it, sequence b has page b

  QK_HOST_DEVICE Sequence operator[](int b) const {
    const int64_t first = first_row_of(b), last = first_row_of(b + 1);
    const int64_t start = starts ? starts[b] : 0, end = ends[b];
    const int count = 0 <= first && first <= last && last <= rows ? int(last - first) : 0;
    const bool fits = 0 <= start && start <= end && end <= capacity && end - start >= count;
    return {b, int(first), count, int(start), fits && count > 0 ? int(end - start) : 0};
  }

  QK_HOST_DEVICE int64_t first_row_of(int b) const { return query_starts ? query_starts[b] : b; }

  // The last sequence that `passes`, or else the first. Those that pass come before the others.
  template <class Test>
  QK_HOST_DEVICE int last_that(Test passes) const {
    int low = 0;
    for (int high = size; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      passes(middle) ? low = middle : high = middle;
    }
    return low;
  }

  // It is not valid if the row has no owner.
  QK_HOST_DEVICE Sequence owner_of(int row) const {
    const auto starts_before = [&](int b) { return query_starts[b] <= row; };
    Sequence sequence = (*this)[query_starts ? last_that(starts_before) : row];
    if (unsigned(row - sequence.first_row) >= unsigned(sequence.rows)) sequence.length = 0;
    return sequence;
  }

  // The page may be outside the cache.
  QK_HOST_DEVICE int64_t page_of(const Sequence& sequence, int token) const {
    return page_table ? page_table.at(sequence.index, token / page_size) : sequence.index;
  }

  QK_HOST_DEVICE int slot_of(const Sequence& sequence, int token) const {
    return page_table ? token - token / page_size * page_size.value : sequence.start + token;
  }

  // Whether `cache` has the sequence's pages, of which this looks at every `step`-th from `first`.
  QK_HOST_DEVICE bool has_pages(const Cache& cache, const Sequence& sequence, int first = 0,
                                int step = 1) const {
    if (!page_table) return true;
    const int pages = (sequence.length + page_size.value - 1) / page_size;
    bool found = true;
    for (int i = first; i < pages; i += step) {
      found &= cache.has_page(page_table.at(sequence.index, i));
    }
    return found;
  }
};

}  // namespace qk
