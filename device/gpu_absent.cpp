#include "device/gpu.h"
#include "diagnostics/error.h"

namespace meshtrain::device {
namespace {

[[noreturn]] void refuse() { throw Error("this build has no CUDA"); }

}  // namespace

bool built_with_cuda() { return false; }
int gpu_count() { return 0; }
GpuProperties gpu_properties(int /*index*/) { refuse(); }
void use_gpu(int /*index*/) { refuse(); }
void* current_gpu_stream() { refuse(); }
int64_t peak_reserved_bytes(int /*index*/) { refuse(); }
int64_t peak_allocated_bytes(int /*index*/) { refuse(); }
int64_t usable_gpu_bytes(int /*index*/) { refuse(); }
void release_gpu_cache(int /*index*/) { refuse(); }
std::string gpu_library_versions() { refuse(); }
void record_gpu_memory_history() { refuse(); }
std::string gpu_memory_snapshot() { refuse(); }

}  // namespace meshtrain::device
