#pragma once

#include <c10/core/Device.h>

#include <cstdint>

namespace meshtrain::device {

/// From here on, CPU tensors and the C heap keep the memory that they free, for reuse.
void reuse_freed_memory();

/// This process's resident memory, or what it has reserved on a GPU.
int64_t peak_memory_bytes(c10::Device device = c10::kCPU);
/// A GPU's memory, or the machine's, or its container's limit.
int64_t total_memory_bytes(c10::Device device = c10::kCPU);

}  // namespace meshtrain::device
