#include "torch_binding.h"

#include <string>

#include "registration.h"

namespace {

using namespace qk::binding;

template <class F>
void for_each_operation(F f) {
  for (const auto list :
       {attention_operations, experts_operations, gemm_operations, gemm_tuning_operations,
        recording_operations, rmsnorm_operations, sampling_operations, step_operations}) {
    for (const Operation& operation : list()) f(operation);
  }
}

template <class Library>
void implement(Library& ops) {
  for_each_operation([&](const Operation& operation) {
    const std::string schema = operation.schema;
    ops.impl(schema.substr(0, schema.find('(')).c_str(), operation.boxed);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, ops) {
  for_each_operation([&](const Operation& operation) { ops.def(operation.schema); });
}

STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CPU, ops) { implement(ops); }

// Also in a CPU-only build, where a CUDA tensor gets advice in place of the dispatcher's error.
STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CUDA, ops) { implement(ops); }

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
