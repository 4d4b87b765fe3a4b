// The GPU that a launcher runs on. Needs no CUDA header, so that the binding can include it.
#pragma once

#include <cstddef>
#include <memory>

namespace qk {

constexpr int kMaxCluster = 8;  // the largest that every GPU with clusters runs
constexpr int kMaxGpus = 128;   // a device index in torch is a signed byte

// A pip build for other GPUs leaves out the section of build.toml that holds Hopper's kernels.
#ifdef QK_WITHOUT_SM90
constexpr bool kHasHopperKernels = false;
#else
constexpr bool kHasHopperKernels = true;
#endif

struct Gpu {
  int index;
  int capability;       // of the card: 90 is Hopper
  int code_capability;  // that the code now loaded on it was written for; lower under PTX
  int multiprocessors;
  int shared_bytes_per_block;
  double memory_bytes_per_cycle;  // at its peak, in a multiprocessor's cycles
  bool dependent_launch;
  // How many clusters of each size run at once with a multiprocessor to each block.
  int resident_clusters[kMaxCluster + 1];

  // Operands of up to this size are whole in a block's shared memory before its product starts.
  int preloadable_bytes() const { return shared_bytes_per_block * 7 / 8; }

  // A block that asks for this much shared memory keeps its like off its multiprocessor.
  int unshared_bytes() const { return shared_bytes_per_block / 2 + 1; }

  bool runs_hopper_kernels() const {
    return kHasHopperKernels && capability == 90 && code_capability == 90;
  }
};

// The current device, whose index this is. Throws if the build has no code for it.
const Gpu& current_gpu(int index);

class Graph;

struct Stream {
  const Gpu& gpu;
  void* handle;
  Graph* recording;  // if there is one, launches are added to it and do not run
};

// A chain of launches that can run many times. It is built node by node: unlike capturing a stream,
// that involves no other thread, stream, allocator or random generator.
std::shared_ptr<Graph> new_graph();

void replay(Graph& graph, const Stream& stream);

// Copies host memory to the device inside kernel arguments. Unlike a memcpy it never waits, needs
// no pinned memory, can be captured in a graph, and is done with `source` on return.
void upload(void* target, const void* source, size_t bytes, const Stream& stream);

}  // namespace qk
