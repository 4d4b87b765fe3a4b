// Asynchronous copies into shared memory, and loads from there into mma's operands. Places in
// shared memory are 32-bit addresses.
#pragma once

#include "common/types.h"

namespace qk::ptx {

QK_DEVICE uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// Copies one vector. If it does not exist, writes zeros and reads nothing.
QK_DEVICE void copy_async(uint32_t target, const void* source, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(exists ? kVectorBytes : 0)
               : "memory");
}

// The same for one word. Its neighbours are wanted soon, so L2 fetches them too.
QK_DEVICE void copy_word_async(uint32_t target, const uint32_t* source, bool exists) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;" ::"r"(target), "l"(source),
               "r"(exists ? 4 : 0)
               : "memory");
}

QK_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns once at most this many of the thread's committed groups are under way.
template <int kPending>
QK_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

QK_DEVICE uint32_t load_word(uint32_t address) {
  uint32_t word;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

QK_DEVICE uint32_t load_halfword(uint32_t address) {
  uint32_t half;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(half) : "r"(address) : "memory");
  return half;
}

QK_DEVICE void store_vector(uint32_t address, const uint32_t (&words)[4]) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// One vector of them.
QK_DEVICE void load_floats(float* values, uint32_t address) {
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(values[0]), "=f"(values[1]), "=f"(values[2]), "=f"(values[3])
               : "r"(address)
               : "memory");
}

// Both load four 8x8 blocks of 16-bit values. Lanes 8i to 8i + 7 give the addresses of block i's
// rows, and blocks[i] gets columns 2c and 2c + 1 of row g (see ptx::mma), or of the transpose.
QK_DEVICE void load_blocks(uint32_t (&blocks)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
               : "r"(address)
               : "memory");
}

QK_DEVICE void load_blocks_transposed(uint32_t (&blocks)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
               : "r"(address)
               : "memory");
}

}  // namespace qk::ptx
