#include <ATen/Context.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>

#include "device/gpu.h"

namespace meshtrain::device {

bool built_with_cuda() { return true; }

// LibTorch's own count prints a warning where the driver is missing or too old.
int gpu_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  std::ignore = cudaGetLastError();
  return 0;
}

GpuProperties gpu_properties(int index) {
  cudaDeviceProp properties{};
  C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, index));
  return {.name = properties.name,
          .id = std::string(properties.uuid.bytes, sizeof(properties.uuid.bytes)),
          .memory_bytes = static_cast<int64_t>(properties.totalGlobalMem),
          .generation = properties.major};
}

void use_gpu(int index) {
  c10::cuda::set_device(static_cast<c10::DeviceIndex>(index));
  at::globalContext().lazyInitDevice(c10::kCUDA);
}

void* current_gpu_stream() { return c10::cuda::getCurrentCUDAStream().stream(); }

int64_t peak_reserved_bytes(int index) {
  const auto statistics =
      c10::cuda::CUDACachingAllocator::getDeviceStats(static_cast<c10::DeviceIndex>(index));
  return statistics.reserved_bytes[static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE)]
      .peak;
}

}  // namespace meshtrain::device
