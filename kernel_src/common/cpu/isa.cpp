#include "common/cpu/isa.h"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string>

namespace qk {
namespace {

Isa best_present() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("x86-64-v4")) {
    return __builtin_cpu_supports("avx512bf16") ? Isa::kAvx512Bf16 : Isa::kAvx512;
  }
  if (__builtin_cpu_supports("x86-64-v3")) return Isa::kAvx2;
#endif
  return Isa::kPlain;
}

Isa best_allowed() {
  const char* variable = std::getenv("QWEN3_KERNELS_MAX_CPU_ISA");
  const std::string name = variable ? variable : "";
  if (name == "plain") return Isa::kPlain;
  if (name == "avx2") return Isa::kAvx2;
  if (name == "avx512") return Isa::kAvx512;
  if (name == "avx512_bf16" || name.empty()) return Isa::kAvx512Bf16;
  throw std::runtime_error(
      "QWEN3_KERNELS_MAX_CPU_ISA must be plain, avx2, avx512 or avx512_bf16, got " + name);
}

}  // namespace

Isa cpu_isa() {
  static const Isa isa = std::min(best_present(), best_allowed());
  return isa;
}

}  // namespace qk
