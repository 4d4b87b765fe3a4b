// The operations as torch sees them. Each checks its arguments before it launches anything.
//
// Those that return bool have no kernel for some devices, dtypes or sizes. They then return false
// after the checks, with nothing written, and the Python caller computes the result in torch.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <vector>

namespace qk::binding {

using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;

struct Operation {
  const char* schema;
  void (*boxed)(StableIValue* stack, uint64_t arguments, uint64_t results);
};
using Operations = std::vector<Operation>;

Operations attention_operations();
Operations experts_operations();
Operations gemm_operations();
Operations gemm_tuning_operations();
Operations recording_operations();
Operations rmsnorm_operations();
Operations sampling_operations();
Operations step_operations();

}  // namespace qk::binding
