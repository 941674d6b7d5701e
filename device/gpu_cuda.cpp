#include <ATen/Context.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/AllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>
#include <cublasLt.h>
#include <torch/csrc/cuda/memory_snapshot.h>
#include <torch/csrc/cuda/nccl.h>

#include <cstdlib>

#include "device/gpu.h"
#include "diagnostics/text.h"

namespace meshtrain::device {
namespace {

/// With fixed-size segments, fragmentation can cause an out-of-memory error in a run that fits.
void prefer_expandable_segments() {
  std::string settings;
  for (const char* name : {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}) {
    if (const char* value = std::getenv(name); value != nullptr && *value != 0) settings = value;
  }
  for (const char* users_choice : {"expandable_segments", "backend"}) {
    if (settings.find(users_choice) != std::string::npos) return;
  }
  c10::CachingAllocator::setAllocatorSettings(
      concat(settings, settings.empty() ? "" : ",", "expandable_segments:True"));
}

/// Streams that share a hardware queue can block each other, and a pipeline's early receive would
/// then hold up the send that its peer waits for. CUDA has 8 queues unless it starts with more.
bool ask_for_all_hardware_queues() {
  return ::setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", /*overwrite=*/0) == 0;
}

auto reserved_bytes(int index) {
  return c10::cuda::CUDACachingAllocator::getDeviceStats(static_cast<c10::DeviceIndex>(index))
      .reserved_bytes[static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE)];
}

}  // namespace

bool built_with_cuda() { return true; }

// LibTorch's own count prints a warning where the driver is missing or too old.
int gpu_count() {
  // This is a process's first call of CUDA.
  [[maybe_unused]] static const bool asked = ask_for_all_hardware_queues();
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
  prefer_expandable_segments();
  // NVIDIA's containers turn TF32 on, and the reference GEMM would then be the less exact one.
  at::globalContext().setAllowTF32CuBLAS(false);
  c10::cuda::set_device(static_cast<c10::DeviceIndex>(index));
  at::globalContext().lazyInitDevice(c10::kCUDA);
}

void* current_gpu_stream() { return c10::cuda::getCurrentCUDAStream().stream(); }

int64_t peak_reserved_bytes(int index) { return reserved_bytes(index).peak; }

int64_t peak_allocated_bytes(int index) {
  return c10::cuda::CUDACachingAllocator::getDeviceStats(static_cast<c10::DeviceIndex>(index))
      .allocated_bytes[static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE)]
      .peak;
}

int64_t usable_gpu_bytes(int index) {
  const auto [free, total] =
      c10::cuda::CUDACachingAllocator::get()->getMemoryInfo(static_cast<c10::DeviceIndex>(index));
  return static_cast<int64_t>(free) + reserved_bytes(index).current;
}

void release_gpu_cache(int index) {
  c10::cuda::CUDACachingAllocator::emptyCache();
  c10::cuda::CUDACachingAllocator::resetPeakStats(static_cast<c10::DeviceIndex>(index));
}

std::string gpu_library_versions() {
  int driver = 0;
  int runtime = 0;
  C10_CUDA_CHECK(cudaDriverGetVersion(&driver));
  C10_CUDA_CHECK(cudaRuntimeGetVersion(&runtime));
  const auto of_cuda = [](int number) { return concat(number / 1000, ".", number % 1000 / 10); };
  const auto in_hundreds = [](auto number) {
    return concat(number / 10000, ".", number / 100 % 100, ".", number % 100);
  };
  const uint64_t nccl = torch::cuda::nccl::version();
  return concat("driver for CUDA ", of_cuda(driver), ", runtime ", of_cuda(runtime), ", cuBLASLt ",
                in_hundreds(cublasLtGetVersion()), ", cuDNN ",
                in_hundreds(at::detail::getCUDAHooks().versionRuntimeCuDNN()), ", NCCL ",
                nccl >> 32U, ".", (nccl >> 16U) & 0xFFFFU, ".", nccl & 0xFFFFU);
}

void record_gpu_memory_history() {
  // By default LibTorch starts addr2line for each library, which takes minutes and may be missing.
  ::setenv("TORCH_SYMBOLIZE_MODE", "fast", /*overwrite=*/0);
  constexpr size_t kEntries = 100'000;  // as in torchtitan
  const std::optional<std::string> all = "all";
  torch::cuda::_record_memory_history(/*enabled=*/all, /*context=*/all, /*stacks=*/*all, kEntries);
}

std::string gpu_memory_snapshot() { return torch::cuda::_memory_snapshot_pickled(); }

}  // namespace meshtrain::device
