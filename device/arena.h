#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <set>
#include <utility>

namespace meshtrain::device {

/// A best-fit allocator over one range of addresses. It keeps what it has touched, in huge pages
/// where the kernel grants them, so repeating a pattern of allocations causes no page fault.
class Arena {
 public:
  static constexpr size_t kAlignment = 256;

  /// Reserves addresses, not memory.
  explicit Arena(size_t capacity);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  /// Null when the range or the machine is full.
  void* allocate(size_t bytes);
  void release(void* address);
  /// The extent of the range that has ever been handed out.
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
