// How a CPU kernel reaches torch's threads.
#pragma once

#include <cstdint>
#include <functional>

namespace qk {

// Calls work(first, end) on disjoint ranges that cover `count` tasks, each of about `cost`
// elements, and returns when all are done.
using ParallelFor = void (&)(int64_t count, int64_t cost,
                             const std::function<void(int64_t, int64_t)>& work);

}  // namespace qk
