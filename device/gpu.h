#pragma once

#include <cstdint>
#include <string>

// Wrappers for the calls that need CUDA's headers. A build without CUDA reports no GPUs.
namespace meshtrain::device {

bool built_with_cuda();
/// Returns the number of visible GPUs, or 0 if there is no usable driver.
int gpu_count();

/// What the CUDA driver reports about one GPU.
struct GpuProperties {
  std::string name;
  std::string id;  ///< the GPU's UUID as raw bytes, which identifies it across processes
  int64_t memory_bytes = 0;
  int generation = 0;  ///< the major compute capability
};
GpuProperties gpu_properties(int index);

/// Makes GPU `index` this thread's current device. Call it before allocating any tensor there.
void use_gpu(int index);
/// Returns this thread's current CUDA stream, as a cudaStream_t.
void* current_gpu_stream();
/// Returns the peak memory reserved by LibTorch's caching allocator.
int64_t peak_reserved_bytes(int index);
/// Returns the most of that memory that tensors have held at once.
int64_t peak_allocated_bytes(int index);
/// Returns the memory available to tensors: what is free, plus what the caching allocator has
/// reserved. That excludes the CUDA context, NCCL's buffers and other processes.
int64_t usable_gpu_bytes(int index);
/// Releases the caching allocator's unused memory to the driver, and resets its peak statistics.
void release_gpu_cache(int index);

/// Returns a line such as "driver for CUDA 13.0, runtime 13.0, cuBLASLt 13.1.0, cuDNN 9.19.0, NCCL
/// 2.28.9".
std::string gpu_library_versions();

/// Makes the caching allocator keep its latest allocations and frees, with their call stacks.
void record_gpu_memory_history();
/// Returns the allocator's segments and that history, as the pickle that PyTorch's viewer opens.
std::string gpu_memory_snapshot();

}  // namespace meshtrain::device
