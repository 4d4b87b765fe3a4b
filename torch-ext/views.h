// From tensors to the pointers, strides and streams that kernel_src works with.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/ops.h>

#include "checks.h"
#include "common/gpu.h"
#include "common/indices.h"
#include "common/rows.h"
#include "common/threads.h"

namespace qk::binding {

using torch::headeronly::ScalarType;

// A new contiguous tensor on the device of `like`.
Tensor allocate(const Tensor& like, Sizes sizes, std::optional<ScalarType> type = std::nullopt);

// The shape of `like`, but for its last size.
std::vector<int64_t> with_width(const Tensor& like, int64_t width);

// Nothing if the last dimension is not dense, or if the others are too tangled.
std::optional<Rows> rows_in_place(const Tensor& tensor);

// Where a tensor cannot be read in place, first replaces it by a copy.
Rows rows_to_read(Tensor& tensor);

// Where a tensor is neither int32 nor int64, first replaces it by a copy.
Indices indices_to_read(const char* name, Tensor& tensor);

int64_t count_rows(const Tensor& tensor);

// The ParallelFor of torch's threads. It gives each enough work to be worth waking it.
void on_cpu(int64_t count, int64_t cost, const std::function<void(int64_t, int64_t)>& work);

// This thread's, if any.
Graph* graph_being_recorded();

// Bytes for the next kernels alone. A recording keeps them, and lends them to its later kernels
// too.
Tensor allocate_scratch(const Tensor& like, int64_t bytes);

// Zeros that the open recording keeps, and lends to all its kernels. Each must leave them zero.
int* recorded_counters(const Tensor& like, int64_t count);

// Calls f(stream) with the tensor's device current. A CPU-only build never instantiates f.
template <class F>
void on_gpu(const Tensor& tensor, [[maybe_unused]] const F& f) {
  const int index = tensor.get_device_index();
#ifdef CUDA_KERNEL
  const torch::stable::accelerator::DeviceGuard guard(index);
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(index, &stream));
  f(Stream{current_gpu(index), stream, graph_being_recorded()});
#else
  throw std::runtime_error(
      "this build of qwen3-kernels is CPU-only, and got a tensor on cuda:" + std::to_string(index) +
      ". Load the CUDA build with get_kernel (without backend=\"cpu\"), or reinstall from source "
      "on the machine with the GPU, or with TORCH_CUDA_ARCH_LIST set");
#endif
}

}  // namespace qk::binding
