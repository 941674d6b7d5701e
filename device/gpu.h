#pragma once

#include <cstdint>
#include <string>

// All that needs CUDA's own headers. A build without CUDA has no GPUs.
namespace meshtrain::device {

bool built_with_cuda();
/// 0 without a driver.
int gpu_count();

struct GpuProperties {
  std::string name;
  std::string id;  ///< the same in all processes that see this GPU, and in no others
  int64_t memory_bytes = 0;
  int generation = 0;  ///< the major compute capability
};
GpuProperties gpu_properties(int index);

/// Makes it this thread's current GPU. Call it before any tensor is made there.
void use_gpu(int index);
/// This thread's, as a cudaStream_t.
void* current_gpu_stream();
/// The most that LibTorch's allocator has held.
int64_t peak_reserved_bytes(int index);

}  // namespace meshtrain::device
