#pragma once

#include <c10/core/Device.h>

#include <cstdint>

namespace meshtrain::device {

/// Installs a caching allocator for CPU tensors, and tunes malloc to keep freed memory for reuse.
void reuse_freed_memory();

/// Returns this process's peak resident memory, or on a GPU the peak that it has reserved.
int64_t peak_memory_bytes(c10::Device device = c10::kCPU);
/// Returns the part of that peak that tensors took. On the CPU, that is the extent of the arena.
int64_t peak_tensor_bytes(c10::Device device);
/// Returns a GPU's total memory, or for the CPU the machine's, capped by the cgroup's limit.
int64_t total_memory_bytes(c10::Device device = c10::kCPU);

}  // namespace meshtrain::device
