// Hopper's warpgroup-wide matrix instructions, and what warpgroups need to work together.
#pragma once

#include <type_traits>

#include "common/types.h"

namespace qk::ptx {

// An operand's rows are 128 bytes of K, in the copy engine's 128-byte swizzle. It is named by its
// address in the block's shared memory, in units of this many bytes.
constexpr int kOperandUnit = 16;

QK_DEVICE uint32_t wgmma_operand(uint32_t address) { return (address & 0x3FFFF) / kOperandUnit; }

QK_DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

QK_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
QK_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Stops the compiler from moving a use of the accumulators across this point.
template <int N>
QK_DEVICE void pin(float (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

template <int N>
QK_DEVICE void pin(uint32_t (&operand)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(operand[i])::"memory");
}

// Barrier 0 is the block's, and 1 is that of sync_warps.
QK_DEVICE void warpgroup_sync(int warpgroup) {
  asm volatile("bar.sync %0, 128;" ::"r"(warpgroup + 2) : "memory");
}

// Two warpgroups take turns: each waits for its own, and later passes it to the other.
QK_DEVICE void wait_for_turn(int warpgroup) {
  asm volatile("bar.sync %0, 256;" ::"r"(warpgroup + 2) : "memory");
}

QK_DEVICE void pass_turn_to(int warpgroup) {
  asm volatile("bar.arrive %0, 256;" ::"r"(warpgroup + 2) : "memory");
}

// Each sets how many registers the threads of this warpgroup have, out of the block's.
template <int kRegisters>
QK_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
QK_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Both store two 8x8 blocks of 16-bit accumulators. Lanes 0-15 give the addresses of the 16 rows.
QK_DEVICE void store_blocks(uint32_t address, uint32_t first, uint32_t second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(address),
               "r"(first), "r"(second)
               : "memory");
}

QK_DEVICE void store_blocks_transposed(uint32_t address, uint32_t first, uint32_t second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(address),
               "r"(first), "r"(second)
               : "memory");
}

// An instruction names each of its N / 2 accumulators. The operands come first, as %0 and %1, so
// that each width's list extends the one before.
#define QK_NAMES_8 "%2,%3,%4,%5"
#define QK_NAMES_16 QK_NAMES_8 ",%6,%7,%8,%9"
#define QK_NAMES_24 QK_NAMES_16 ",%10,%11,%12,%13"
#define QK_NAMES_32 QK_NAMES_24 ",%14,%15,%16,%17"
#define QK_NAMES_40 QK_NAMES_32 ",%18,%19,%20,%21"
#define QK_NAMES_48 QK_NAMES_40 ",%22,%23,%24,%25"
#define QK_NAMES_56 QK_NAMES_48 ",%26,%27,%28,%29"
#define QK_NAMES_64 QK_NAMES_56 ",%30,%31,%32,%33"
#define QK_NAMES_72 QK_NAMES_64 ",%34,%35,%36,%37"
#define QK_NAMES_80 QK_NAMES_72 ",%38,%39,%40,%41"
#define QK_NAMES_88 QK_NAMES_80 ",%42,%43,%44,%45"
#define QK_NAMES_96 QK_NAMES_88 ",%46,%47,%48,%49"
#define QK_NAMES_104 QK_NAMES_96 ",%50,%51,%52,%53"
#define QK_NAMES_112 QK_NAMES_104 ",%54,%55,%56,%57"
#define QK_NAMES_120 QK_NAMES_112 ",%58,%59,%60,%61"
#define QK_NAMES_128 QK_NAMES_120 ",%62,%63,%64,%65"
#define QK_NAMES_136 QK_NAMES_128 ",%66,%67,%68,%69"
#define QK_NAMES_144 QK_NAMES_136 ",%70,%71,%72,%73"
#define QK_NAMES_152 QK_NAMES_144 ",%74,%75,%76,%77"
#define QK_NAMES_160 QK_NAMES_152 ",%78,%79,%80,%81"
#define QK_NAMES_168 QK_NAMES_160 ",%82,%83,%84,%85"
#define QK_NAMES_176 QK_NAMES_168 ",%86,%87,%88,%89"
#define QK_NAMES_184 QK_NAMES_176 ",%90,%91,%92,%93"
#define QK_NAMES_192 QK_NAMES_184 ",%94,%95,%96,%97"
#define QK_NAMES_200 QK_NAMES_192 ",%98,%99,%100,%101"
#define QK_NAMES_208 QK_NAMES_200 ",%102,%103,%104,%105"
#define QK_NAMES_216 QK_NAMES_208 ",%106,%107,%108,%109"
#define QK_NAMES_224 QK_NAMES_216 ",%110,%111,%112,%113"
#define QK_NAMES_232 QK_NAMES_224 ",%114,%115,%116,%117"
#define QK_NAMES_240 QK_NAMES_232 ",%118,%119,%120,%121"
#define QK_NAMES_248 QK_NAMES_240 ",%122,%123,%124,%125"
#define QK_NAMES_256 QK_NAMES_248 ",%126,%127,%128,%129"
#define QK_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define QK_VALUES_8 QK_FOUR(0)
#define QK_VALUES_16 QK_VALUES_8, QK_FOUR(4)
#define QK_VALUES_24 QK_VALUES_16, QK_FOUR(8)
#define QK_VALUES_32 QK_VALUES_24, QK_FOUR(12)
#define QK_VALUES_40 QK_VALUES_32, QK_FOUR(16)
#define QK_VALUES_48 QK_VALUES_40, QK_FOUR(20)
#define QK_VALUES_56 QK_VALUES_48, QK_FOUR(24)
#define QK_VALUES_64 QK_VALUES_56, QK_FOUR(28)
#define QK_VALUES_72 QK_VALUES_64, QK_FOUR(32)
#define QK_VALUES_80 QK_VALUES_72, QK_FOUR(36)
#define QK_VALUES_88 QK_VALUES_80, QK_FOUR(40)
#define QK_VALUES_96 QK_VALUES_88, QK_FOUR(44)
#define QK_VALUES_104 QK_VALUES_96, QK_FOUR(48)
#define QK_VALUES_112 QK_VALUES_104, QK_FOUR(52)
#define QK_VALUES_120 QK_VALUES_112, QK_FOUR(56)
#define QK_VALUES_128 QK_VALUES_120, QK_FOUR(60)
#define QK_VALUES_136 QK_VALUES_128, QK_FOUR(64)
#define QK_VALUES_144 QK_VALUES_136, QK_FOUR(68)
#define QK_VALUES_152 QK_VALUES_144, QK_FOUR(72)
#define QK_VALUES_160 QK_VALUES_152, QK_FOUR(76)
#define QK_VALUES_168 QK_VALUES_160, QK_FOUR(80)
#define QK_VALUES_176 QK_VALUES_168, QK_FOUR(84)
#define QK_VALUES_184 QK_VALUES_176, QK_FOUR(88)
#define QK_VALUES_192 QK_VALUES_184, QK_FOUR(92)
#define QK_VALUES_200 QK_VALUES_192, QK_FOUR(96)
#define QK_VALUES_208 QK_VALUES_200, QK_FOUR(100)
#define QK_VALUES_216 QK_VALUES_208, QK_FOUR(104)
#define QK_VALUES_224 QK_VALUES_216, QK_FOUR(108)
#define QK_VALUES_232 QK_VALUES_224, QK_FOUR(112)
#define QK_VALUES_240 QK_VALUES_232, QK_FOUR(116)
#define QK_VALUES_248 QK_VALUES_240, QK_FOUR(120)
#define QK_VALUES_256 QK_VALUES_248, QK_FOUR(124)

// A descriptor's upper word says: 128-byte swizzle, and 1024 bytes from eight rows to the next.
#define QK_WGMMA(N, TYPE)                                                                \
  asm volatile(                                                                          \
      "{\n.reg .b64 a, b;\nmov.b64 a, {%0, 0x40000040};\nmov.b64 b, {%1, 0x40000040};\n" \
      "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " {" QK_NAMES_##N  \
      "}, a, b, 1, 1, 1, 0, 0;\n}"                                                       \
      : "+r"(a), "+r"(b), QK_VALUES_##N)

// d[64xN] += a[64x16] b[Nx16]^T. Each warp holds 16 rows, every 8 columns laid out as in ptx::mma.
#define QK_DEFINE_WGMMA(N)                                          \
  template <class T>                                                \
  QK_DEVICE void wgmma(float (&d)[N / 2], uint32_t a, uint32_t b) { \
    if constexpr (std::is_same_v<T, F16>) {                         \
      QK_WGMMA(N, "f16");                                           \
    } else {                                                        \
      QK_WGMMA(N, "bf16");                                          \
    }                                                               \
  }

QK_DEFINE_WGMMA(8)
QK_DEFINE_WGMMA(16)
QK_DEFINE_WGMMA(24)
QK_DEFINE_WGMMA(32)
QK_DEFINE_WGMMA(40)
QK_DEFINE_WGMMA(48)
QK_DEFINE_WGMMA(56)
QK_DEFINE_WGMMA(64)
QK_DEFINE_WGMMA(72)
QK_DEFINE_WGMMA(80)
QK_DEFINE_WGMMA(88)
QK_DEFINE_WGMMA(96)
QK_DEFINE_WGMMA(104)
QK_DEFINE_WGMMA(112)
QK_DEFINE_WGMMA(120)
QK_DEFINE_WGMMA(128)
QK_DEFINE_WGMMA(136)
QK_DEFINE_WGMMA(144)
QK_DEFINE_WGMMA(152)
QK_DEFINE_WGMMA(160)
QK_DEFINE_WGMMA(168)
QK_DEFINE_WGMMA(176)
QK_DEFINE_WGMMA(184)
QK_DEFINE_WGMMA(192)
QK_DEFINE_WGMMA(200)
QK_DEFINE_WGMMA(208)
QK_DEFINE_WGMMA(216)
QK_DEFINE_WGMMA(224)
QK_DEFINE_WGMMA(232)
QK_DEFINE_WGMMA(240)
QK_DEFINE_WGMMA(248)
QK_DEFINE_WGMMA(256)

#define QK_WGMMA_FROM_REGISTERS(N, TYPE, A, TRANSPOSED)                                       \
  asm volatile(                                                                               \
      "{\n.reg .b64 b;\n.reg .pred p;\nmov.b64 b, {%0, 0x40000040};\nsetp.ne.b32 p, %1, 0;\n" \
      "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " {" QK_NAMES_##N       \
      "}, {" A "}, b, p, 1, 1, " TRANSPOSED ";\n}"                                            \
      : "+r"(b), "+r"(adds), QK_VALUES_##N                                                    \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "n"(int(kTransposed)))

// The same with each warp's rows of `a` in registers, as ptx::mma has them. Unless it `adds`, the
// product replaces d. With kTransposed, b is stored as [16xN], in panels of 64 columns.
#define QK_DEFINE_WGMMA_FROM_REGISTERS(N, A, TRANSPOSED)                                  \
  template <class T, bool kTransposed>                                                    \
  QK_DEVICE void wgmma(float (&d)[N / 2], const uint32_t (&a)[4], uint32_t b, int adds) { \
    if constexpr (std::is_same_v<T, F16>) {                                               \
      QK_WGMMA_FROM_REGISTERS(N, "f16", A, TRANSPOSED);                                   \
    } else {                                                                              \
      QK_WGMMA_FROM_REGISTERS(N, "bf16", A, TRANSPOSED);                                  \
    }                                                                                     \
  }

QK_DEFINE_WGMMA_FROM_REGISTERS(8, "%6,%7,%8,%9", "%10")
QK_DEFINE_WGMMA_FROM_REGISTERS(16, "%10,%11,%12,%13", "%14")
QK_DEFINE_WGMMA_FROM_REGISTERS(32, "%18,%19,%20,%21", "%22")
QK_DEFINE_WGMMA_FROM_REGISTERS(64, "%34,%35,%36,%37", "%38")
QK_DEFINE_WGMMA_FROM_REGISTERS(128, "%66,%67,%68,%69", "%70")
QK_DEFINE_WGMMA_FROM_REGISTERS(256, "%130,%131,%132,%133", "%134")

// A transposed operand's name also says how far apart its panels are.
QK_DEVICE uint32_t wgmma_panels(uint32_t address, int panel_bytes) {
  return wgmma_operand(address) | panel_bytes / kOperandUnit << 16;
}

}  // namespace qk::ptx
