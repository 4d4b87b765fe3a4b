// Dependent launch and thread block clusters. Before sm_90 a kernel starts only when the one before
// has ended, and every block is a cluster of its own.
#pragma once

#include "common/types.h"

namespace qk::ptx {

// The kernel before may still be writing any argument. Until this returns, a kernel may only set
// itself up and prefetch to L2, which holds no stale data. Every block must call it: later kernels
// rely on this one not ending before its predecessor.
QK_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

QK_DEVICE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

QK_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// An atomic addition that also passes on what came before it, to blocks whose additions follow.
QK_DEVICE int add_in_order(int* count, int amount) {
  int before;
  asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(count), "r"(amount)
               : "memory");
  return before;
}

QK_DEVICE int cluster_size() {
  int size = 1;
#if __CUDA_ARCH__ >= 900
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
#endif
  return size;
}

QK_DEVICE int cluster_rank() {
  int rank = 0;
#if __CUDA_ARCH__ >= 900
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
#endif
  return rank;
}

QK_DEVICE unsigned cluster_index() {
  unsigned index = blockIdx.x;
#if __CUDA_ARCH__ >= 900
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
#endif
  return index;
}

// A barrier for all threads of the cluster, which orders their accesses to memory.
QK_DEVICE void cluster_sync() {
#if __CUDA_ARCH__ >= 900
  if (cluster_size() > 1) {
    asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
    return;
  }
#endif
  __syncthreads();
}

// For a range of whole vectors. Only sm_90 and later can do this in one instruction.
QK_DEVICE void prefetch_range_to_l2(const void* address, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// The two halves of a barrier that orders no accesses, and only tells that all blocks have got
// there. A block must be running for as long as another touches its shared memory.
QK_DEVICE void announce_to_cluster() {
#if __CUDA_ARCH__ >= 900
  if (cluster_size() > 1) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

QK_DEVICE void wait_for_cluster() {
#if __CUDA_ARCH__ >= 900
  if (cluster_size() > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

// A barrier for this many warps of the block.
QK_DEVICE void sync_warps(int warps) {
  asm volatile("bar.sync 1, %0;" ::"r"(warps * 32) : "memory");
}

// The same place in the shared memory of block `rank`.
template <class T>
QK_DEVICE T* in_block(T* shared, int rank) {
#if __CUDA_ARCH__ >= 900
  if (cluster_size() > 1) asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
#endif
  return shared;
}

}  // namespace qk::ptx
