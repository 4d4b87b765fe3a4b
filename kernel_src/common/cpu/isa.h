// Which of the processor's instruction sets the CPU kernels use.
#pragma once

namespace qk {

// Each includes those before it. kPlain is SSE2 on x86-64, and NEON on aarch64.
enum class Isa { kPlain, kAvx2, kAvx512, kAvx512Bf16 };

// The best that this processor has and that QWEN3_KERNELS_MAX_CPU_ISA allows.
Isa cpu_isa();

}  // namespace qk

// The copy of `name` for cpu_isa(), among those that each_isa.h compiled.
#ifdef __x86_64__
#define QK_FOR_THIS_CPU(name) \
  (cpu_isa() >= Isa::kAvx512 ? avx512::name : cpu_isa() == Isa::kAvx2 ? avx2::name : plain::name)
#else
#define QK_FOR_THIS_CPU(name) plain::name
#endif
