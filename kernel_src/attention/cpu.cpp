// Attention on the CPU. A task takes some queries that share a key-value head through their
// context, in tiles counted from the sequence's start. Each query has its own softmax and its own
// chain of sums, so its bits do not depend on its neighbours, the pages or the threads. Decoding is
// bound by memory, and a prefill by the multipliers.
#include <atomic>
#include <cfloat>
#include <cmath>
#include <vector>

#include "attention/attention.h"

namespace qk {
namespace {

// Enough to make reading a tile a small part of the work, and few enough to stay in L2.
constexpr int kTaskQueries = 96;

// Neighbouring rows of q, of one sequence.
struct Run {
  Sequence sequence;
  int first_row, rows;
};

std::vector<Run> find_runs(const AttentionArgs& args) {
  const int most_rows = ceil_div(kTaskQueries, args.shape.group());
  std::vector<Run> runs;
  for (int row = 0; row < args.batch.rows; row += runs.back().rows) {
    Sequence sequence = args.batch.owner_of(row);
    const int left = sequence.is_valid() ? sequence.first_row + sequence.rows - row : 1;
    if (!args.batch.has_pages(args.cache, sequence)) sequence.length = 0;
    runs.push_back({sequence, row, std::min(left, most_rows)});
  }
  return runs;
}

}  // namespace
}  // namespace qk

#define QK_EACH_ISA "attention/cpu_task.h"
#include "common/cpu/each_isa.h"

namespace qk {

void attention_cpu(const AttentionArgs& args, ParallelFor parallel_for) {
  const std::vector<Run> runs = find_runs(args);
  const int64_t count = runs.size(), tasks = count * args.shape.kv_heads;
  int64_t longest = 1;
  for (const Run& run : runs) longest = std::max<int64_t>(longest, run.sequence.length);
  // Contexts differ in length, so threads take tasks as they come free, a prompt's last rows first.
  std::atomic<int64_t> left = tasks;
  parallel_for(tasks, longest * args.shape.group() * args.shape.head_dim, [&](int64_t, int64_t) {
    for (int64_t task; (task = --left) >= 0;) {
      QK_FOR_THIS_CPU(attend)(args, runs[task % count], int(task / count));
    }
  });
}

}  // namespace qk
