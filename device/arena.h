#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <set>
#include <utility>

namespace meshtrain::device {

/// A best-fit caching allocator for host memory, over one reserved address range. Freed memory
/// stays mapped, in huge pages where available, so repeating a pattern of allocations causes no
/// page faults.
class Arena {
 public:
  static constexpr size_t kAlignment = 256;

  /// Reserves `capacity` bytes of address space, without committing any memory.
  explicit Arena(size_t capacity);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  /// Returns null if the address range or the machine's memory is exhausted.
  void* allocate(size_t bytes);
  void release(void* address);
  [[nodiscard]] bool contains(const void* address) const;
  /// Returns how many bytes of the range have ever been in use, rounded up to huge pages.
  [[nodiscard]] size_t high_water() const;

 private:
  void add_hole(size_t offset, size_t size);
  void remove_hole(size_t offset, size_t size);

  void* mapping_;
  char* base_ = nullptr;
  size_t capacity_;
  mutable std::mutex mutex_;
  size_t top_ = 0;  // everything from here on is free
  size_t writable_ = 0;
  std::map<size_t, size_t> size_in_use_at_;
  std::map<size_t, size_t> hole_size_at_;
  std::set<std::pair<size_t, size_t>> holes_by_size_;
};

}  // namespace meshtrain::device
