#pragma once

#include <cstdint>

namespace meshtrain::device {

/// From here on, CPU tensors and the C heap keep the memory that they free, for reuse.
void reuse_freed_memory();

int64_t peak_resident_bytes();
/// The machine's memory, or its container's limit.
int64_t total_memory_bytes();

}  // namespace meshtrain::device
