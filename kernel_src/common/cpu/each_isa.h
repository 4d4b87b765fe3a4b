// Compiles the file that QK_EACH_ISA names once for each instruction set, in namespaces `plain`,
// `avx2` and `avx512`, after that set's vectors. One build serves every processor, so compiler
// flags cannot do this. The file may include others that are written for this, such as formats.h.
// Any other header must come before this one.
#include <algorithm>
#include <cmath>
#include <memory>
#include <type_traits>

#include "common/cpu/isa.h"
#include "common/simd.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// Loops over a register tile must vanish, or the tile stays in memory.
#define QK_UNROLL _Pragma("GCC unroll 16")
#define QK_INLINE inline __attribute__((always_inline))
// A function that stays a call has all the registers to itself, and is compiled only once.
#define QK_CALL __attribute__((noinline, noclone))

namespace qk {
namespace {

namespace plain {
#define QK_VECTOR_BITS 128
#include "common/cpu/vectors.h"
#include QK_EACH_ISA
#undef QK_VECTOR_BITS
}  // namespace plain

#ifdef __x86_64__
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c")
namespace avx2 {
#define QK_VECTOR_BITS 256
#include "common/cpu/vectors.h"
#include QK_EACH_ISA
#undef QK_VECTOR_BITS
}  // namespace avx2

// The bf16 instructions appear only where a kernel asks for them, having checked cpu_isa().
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")
namespace avx512 {
#define QK_VECTOR_BITS 512
#include "common/cpu/vectors.h"
#include QK_EACH_ISA
#undef QK_VECTOR_BITS
}  // namespace avx512
#pragma GCC pop_options
#endif

}  // namespace
}  // namespace qk
