// Hopper's tensor copy engine (TMA) and the shared-memory barriers that track it. Places in shared
// memory are 32-bit addresses.
#pragma once

#include <cuda.h>

#include "common/ptx/barrier.cuh"

namespace qk::ptx {

// True in one lane of a converged warp. The compiler then knows that the branch has one thread.
QK_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xFFFFFFFF;\nselp.b32 %0, 1, 0, p;\n}"
               : "=r"(elected));
  return elected;
}

QK_DEVICE void publish_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

QK_DEVICE void barrier_arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// The same place in block `rank` of the cluster.
QK_DEVICE uint32_t address_in_block(uint32_t address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Arrives at a barrier of any block of the cluster, under a predicate and not a branch.
QK_DEVICE void barrier_arrive_if(bool condition, uint32_t barrier) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n@p mbarrier.arrive.shared::cluster.b64 _, "
      "[%0];\n}" ::"r"(barrier),
      "r"(int(condition))
      : "memory");
}

QK_DEVICE void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Where a box starts in a tensor of three dimensions, the innermost first.
struct Corner {
  int x, y, z;
};

// Where a vector lands that would lie at `address`, in a box whose rows are swizzled.
template <int kRowBytes>
QK_DEVICE uint32_t swizzled(uint32_t address) {
  return address ^ (address >> 3 & (kRowBytes - kVectorBytes));
}

QK_DEVICE void tma_prefetch_to_l2(const CUtensorMap& map, Corner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(at.x), "r"(at.y), "r"(at.z)
               : "memory");
}

// An L2 policy for data that is read once, or that of a load with no hint. The latter is
// evict_unchanged: under evict_normal, L2 does not merge different blocks' requests for a line.
QK_DEVICE uint64_t l2_policy(bool read_once) {
  uint64_t policy;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_unchanged.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

QK_DEVICE void tma_load(uint32_t target, const CUtensorMap& map, Corner at, uint32_t barrier,
                        uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(target),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "l"(policy)
      : "memory");
}

// From a tensor of four dimensions.
QK_DEVICE void tma_load(uint32_t target, const CUtensorMap& map, int4 at, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(target),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier)
      : "memory");
}

// Delivers to the same address, and signals the same barrier, in each block whose bit is set.
QK_DEVICE void tma_multicast(uint32_t target, const CUtensorMap& map, Corner at, uint32_t barrier,
                             uint64_t policy, int blocks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(target),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "h"(uint16_t(blocks)), "l"(policy)
      : "memory");
}

// Puts this thread's accesses to shared memory before later ones by the copy engine and by wgmma.
QK_DEVICE void publish_to_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

QK_DEVICE void tma_store(const CUtensorMap& map, Corner at, uint32_t source) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(source)
      : "memory");
}

// Returns once this thread's stores have read their sources.
QK_DEVICE void tma_wait_for_sources() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace qk::ptx
