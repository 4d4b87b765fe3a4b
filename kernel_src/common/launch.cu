#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <stdexcept>
#include <string>

#include "common/launch.cuh"
#include "common/ptx/grid.cuh"

namespace qk {
namespace {

// Never runs. Its attributes tell which of the build's architectures the driver chose.
__global__ void probe() {}

cudaLaunchAttribute cluster_attribute(int size) {
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeClusterDimension;
  attribute.val.clusterDim = {unsigned(size), 1, 1};
  return attribute;
}

int count_resident_clusters(const Gpu& gpu, int size) {
  if (size == 1) return gpu.multiprocessors;
  if (gpu.code_capability < 90) return 0;
  cudaLaunchAttribute cluster = cluster_attribute(size);
  const cudaLaunchConfig_t config{dim3(size), dim3(1),  size_t(gpu.shared_bytes_per_block),
                                  nullptr,    &cluster, 1};
  int clusters = 0;
  if (cudaOccupancyMaxActiveClusters(&clusters, probe, &config) == cudaSuccess) return clusters;
  cudaGetLastError();  // a small GPU or a MIG slice may answer so for a size that it cannot run
  return 0;
}

Gpu describe(int index) {
  const RelaxedCapture relaxed;
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check_cuda(cudaDeviceGetAttribute(&value, which, index), "querying the GPU");
    return value;
  };
  const int major = attribute(cudaDevAttrComputeCapabilityMajor);
  const int minor = attribute(cudaDevAttrComputeCapabilityMinor);
  cudaFuncAttributes code;
  if (const cudaError_t status = cudaFuncGetAttributes(&code, probe); status != cudaSuccess) {
    cudaGetLastError();
    const std::string arch = std::to_string(major) + "." + std::to_string(minor);
    throw std::runtime_error(
        "this build of qwen3-kernels has no code for GPU " + std::to_string(index) +
        ", of compute capability " + arch + " (" + cudaGetErrorString(status) +
        "). From 8.0 on, load the Hub's build with get_kernel, or reinstall from source with "
        "TORCH_CUDA_ARCH_LIST=" +
        arch);
  }
  const char* dependent_launch = std::getenv("QWEN3_KERNELS_DEPENDENT_LAUNCH");
  Gpu gpu{};
  gpu.index = index;
  gpu.capability = major * 10 + minor;
  gpu.code_capability = code.ptxVersion;
  gpu.multiprocessors = attribute(cudaDevAttrMultiProcessorCount);
  gpu.shared_bytes_per_block = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  gpu.memory_bytes_per_cycle = 2.0 * attribute(cudaDevAttrMemoryClockRate) *
                               attribute(cudaDevAttrGlobalMemoryBusWidth) / 8 /
                               attribute(cudaDevAttrClockRate);
  gpu.dependent_launch =
      gpu.code_capability >= 90 && !(dependent_launch && std::string(dependent_launch) == "0");
  allow_all_shared_memory(reinterpret_cast<const void*>(probe), gpu);
  for (int size = 1; size <= kMaxCluster; ++size) {
    gpu.resident_clusters[size] = count_resident_clusters(gpu, size);
  }
  return gpu;
}

struct Parcel {
  static constexpr int kCapacity = 2048;
  char* target;
  int size;
  char bytes[kCapacity];
};

__global__ void unpack(const __grid_constant__ Parcel parcel) {
  ptx::wait_for_previous_kernel();
  for (int i = threadIdx.x; i < parcel.size; i += blockDim.x) parcel.target[i] = parcel.bytes[i];
}

}  // namespace

void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("qwen3-kernels failed while ") + action + ": " +
                           cudaGetErrorString(status));
}

const Gpu& current_gpu(int index) {
  static std::mutex mutex;
  static Gpu gpus[kMaxGpus];
  const std::lock_guard<std::mutex> lock(mutex);
  if (gpus[index].capability == 0) gpus[index] = describe(index);
  return gpus[index];
}

void allow_all_shared_memory(const void* kernel, const Gpu& gpu) {
  const RelaxedCapture relaxed;
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  gpu.shared_bytes_per_block),
             "reserving shared memory");
}

void launch_kernel(const void* kernel, const LaunchShape& shape, const Stream& stream,
                   const void* params) {
  if (stream.recording) return record(*stream.recording, kernel, shape, stream.gpu, params);
  cudaLaunchAttribute attributes[2]{};
  unsigned count = 0;
  if (shape.cluster > 1) attributes[count++] = cluster_attribute(shape.cluster);
  if (stream.gpu.dependent_launch) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config{
      shape.grid, shape.block, size_t(shape.shared_bytes), static_cast<cudaStream_t>(stream.handle),
      attributes, count};
  void* arguments[] = {const_cast<void*>(params)};
  check_cuda(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

void upload(void* target, const void* source, size_t bytes, const Stream& stream) {
  for (size_t done = 0; done < bytes; done += Parcel::kCapacity) {
    Parcel parcel{static_cast<char*>(target) + done,
                  int(std::min<size_t>(Parcel::kCapacity, bytes - done)),
                  {}};
    memcpy(parcel.bytes, static_cast<const char*>(source) + done, parcel.size);
    launch<unpack>({1, 256}, stream, parcel);
  }
}

}  // namespace qk
