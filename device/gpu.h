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
/// What tensors can have: the free memory, and what LibTorch's allocator holds already. It leaves
/// out CUDA's context, NCCL's buffers and other processes.
int64_t usable_gpu_bytes(int index);
/// Gives the allocator's unused memory back to the driver, and starts its peak anew.
void release_gpu_cache(int index);

/// As in "driver for CUDA 13.0, runtime 13.0, cuBLASLt 13.1.0, cuDNN 9.19.0, NCCL 2.28.9".
std::string gpu_library_versions();

}  // namespace meshtrain::device
