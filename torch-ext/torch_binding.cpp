#include "torch_binding.h"

#include <torch/csrc/stable/library.h>

#include "registration.h"

namespace {

template <class Library>
void implement(Library& ops) {
  namespace binding = qk::binding;
  ops.impl("rmsnorm", TORCH_BOX(&binding::rmsnorm));
  ops.impl("rmsnorm_new", TORCH_BOX(&binding::rmsnorm_new));
  ops.impl("add_rmsnorm", TORCH_BOX(&binding::add_rmsnorm));
  ops.impl("gemm", TORCH_BOX(&binding::gemm));
  ops.impl("gemm_qkv", TORCH_BOX(&binding::gemm_qkv));
  ops.impl("gemm_swiglu", TORCH_BOX(&binding::gemm_swiglu));
  ops.impl("sample", TORCH_BOX(&binding::sample));
  ops.impl("qk_norm_rope", TORCH_BOX(&binding::qk_norm_rope));
  ops.impl("decode_attention", TORCH_BOX(&binding::decode_attention));
}

}  // namespace

STABLE_TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, ops) {
  ops.def("rmsnorm(Tensor(a!) out, Tensor input, Tensor weight, float eps) -> ()");
  ops.def("rmsnorm_new(Tensor x, Tensor weight, float eps) -> Tensor");
  ops.def("add_rmsnorm(Tensor x, Tensor residual, Tensor weight, float eps) -> (Tensor, Tensor)");
  ops.def("gemm(Tensor(a!) out, Tensor a, Tensor b, Tensor? bias, Tensor? residual) -> bool");
  ops.def(
      "gemm_qkv(Tensor(a!) out, Tensor a, Tensor q_weight, Tensor k_weight, Tensor v_weight, "
      "Tensor? bias) -> bool");
  ops.def("gemm_swiglu(Tensor(a!) out, Tensor a, Tensor gate_weight, Tensor up_weight) -> bool");
  ops.def(
      "sample(Tensor scores, bool from_probs, bool with_logprobs, Tensor seeds, Tensor? offsets, "
      "SymInt offset, Tensor? temperatures, float temperature, Tensor? top_ks, SymInt top_k, "
      "Tensor? top_ps, float top_p, Tensor? min_ps, float min_p) -> (Tensor, Tensor)");
  ops.def(
      "qk_norm_rope(Tensor(a!) out, Tensor q, Tensor k, Tensor v, Tensor q_weight, "
      "Tensor k_weight, Tensor cos, Tensor sin, Tensor(b!) k_cache, Tensor(c!) v_cache, "
      "Tensor slots, float eps) -> bool");
  ops.def(
      "decode_attention(Tensor(a!) out, Tensor q, Tensor k_cache, Tensor v_cache, Tensor ends, "
      "Tensor? starts, float? scale) -> bool");
}

STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CPU, ops) { implement(ops); }

// Also in a CPU-only build, where a CUDA tensor gets advice in place of the dispatcher's error.
STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CUDA, ops) { implement(ops); }

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
