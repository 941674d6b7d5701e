#include "device/memory.h"

#include <c10/core/CPUAllocator.h>
#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <string>

#include "device/arena.h"
#include "device/cgroup.h"
#include "device/gpu.h"

namespace meshtrain::device {
namespace {

class ArenaAllocator final : public c10::Allocator {
 public:
  // LibTorch has one allocator per process, and its deleters are plain functions. Never destroyed,
  // because tensors may outlive main.
  static ArenaAllocator& instance() {
    static auto* const allocator = new ArenaAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* address = bytes < kSmallestInArena ? nullptr : arena_.allocate(bytes);
    if (address == nullptr) address = c10::GetDefaultCPUAllocator()->raw_allocate(bytes);
    return {address, address, release, c10::Device(c10::kCPU)};
  }

  // LibTorch's oneDNN operators, such as a bfloat16 GEMM on AVX-512, free by the address alone.
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  [[nodiscard]] size_t high_water() const { return arena_.high_water(); }

 private:
  static void release(void* address) {
    Arena& arena = instance().arena_;
    if (arena.contains(address)) {
      arena.release(address);
    } else {
      c10::GetDefaultCPUAllocator()->raw_deallocate(address);
    }
  }

  // Smaller tensors would only fragment the arena.
  static constexpr size_t kSmallestInArena = 16 << 10;
  Arena arena_{2 * static_cast<size_t>(total_memory_bytes())};
};

}  // namespace

void reuse_freed_memory() {
  c10::SetCPUAllocator(&ArenaAllocator::instance(), 1);
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 128 << 20);
}

int64_t peak_memory_bytes(c10::Device device) {
  if (device.is_cuda()) return peak_reserved_bytes(device.index());
  // getrusage would count the peak of the process that started this one, too.
  std::ifstream status("/proc/self/status");
  int64_t kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == "VmHWM:" && status >> kibibytes) break;
  }
  return kibibytes * 1024;
}

int64_t peak_tensor_bytes(c10::Device device) {
  if (device.is_cuda()) return peak_allocated_bytes(device.index());
  return static_cast<int64_t>(ArenaAllocator::instance().high_water());
}

int64_t total_memory_bytes(c10::Device device) {
  if (device.is_cuda()) return gpu_properties(device.index()).memory_bytes;
  const int64_t physical = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return static_cast<int64_t>(
      std::min(static_cast<double>(physical), CgroupLimits::of_this_process().memory_bytes));
}

}  // namespace meshtrain::device
