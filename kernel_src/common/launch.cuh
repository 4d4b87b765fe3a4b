// Launching a kernel with dependent launch, clusters and large shared memory.
#pragma once

#include <cuda_runtime.h>

#include <atomic>

#include "common/gpu.h"

namespace qk {

// Throws std::runtime_error, after clearing the error so that it does not surface elsewhere.
void check_cuda(cudaError_t status, const char* action);

// Lets this thread make calls that CUDA otherwise forbids while any stream is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

struct LaunchShape {
  dim3 grid;
  dim3 block;
  int shared_bytes = 0;
  int cluster = 1;
};

void allow_all_shared_memory(const void* kernel, const Gpu& gpu);

void record(Graph& graph, const void* kernel, const LaunchShape& shape, const Gpu& gpu,
            const void* params);

void launch_kernel(const void* kernel, const LaunchShape& shape, const Stream& stream,
                   const void* params);

// The kernel must call ptx::wait_for_previous_kernel before it touches memory.
template <auto kKernel, class Params>
void launch(const LaunchShape& shape, const Stream& stream, const Params& params) {
  void (*const typed)(Params) = kKernel;
  const void* kernel = reinterpret_cast<const void*>(typed);
  static std::atomic<bool> prepared[kMaxGpus];
  if (shape.shared_bytes > 0 && !prepared[stream.gpu.index]) {
    allow_all_shared_memory(kernel, stream.gpu);
    prepared[stream.gpu.index] = true;
  }
  launch_kernel(kernel, shape, stream, &params);
}

}  // namespace qk
