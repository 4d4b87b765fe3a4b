// Barriers among some of a block's threads. One in shared memory is a 32-bit address, counts
// arrivals, and completes in phases.
#pragma once

#include "common/ptx/copy.cuh"

namespace qk::ptx {

QK_DEVICE void barrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

QK_DEVICE void barrier_arrive(uint32_t barrier) {
  asm volatile("{\n.reg .b64 state;\nmbarrier.arrive.shared.b64 state, [%0];\n}" ::"r"(barrier)
               : "memory");
}

// Arrives once the copies that this thread has started with copy_async have landed.
QK_DEVICE void barrier_arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// As __syncthreads, for warps that reach it in different places.
QK_DEVICE void sync_from_anywhere() { asm volatile("barrier.sync 1;" ::: "memory"); }

#if __CUDA_ARCH__ >= 900
#define QK_POLL "try_wait"  // which sleeps
#else
#define QK_POLL "test_wait"
#endif

// Returns once the phase of this parity is complete. A new barrier has completed parity 1.
QK_DEVICE void barrier_wait(uint32_t barrier, int parity) {
  asm volatile("{\n.reg .pred done;\nagain:\nmbarrier." QK_POLL
               ".parity.shared.b64 done, [%0], %1;\n"
               "@!done bra again;\n}" ::"r"(barrier),
               "r"(parity)
               : "memory");
}

#undef QK_POLL

// Whether barrier_wait would return at once.
QK_DEVICE bool barrier_is_open(uint32_t barrier, int parity) {
  int is_open;
  asm volatile(
      "{\n.reg .pred done;\nmbarrier.test_wait.parity.shared.b64 done, [%1], %2;\n"
      "selp.b32 %0, 1, 0, done;\n}"
      : "=r"(is_open)
      : "r"(barrier), "r"(parity)
      : "memory");
  return is_open;
}

}  // namespace qk::ptx
