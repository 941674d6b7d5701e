#include "device/arena.h"

#include <sys/mman.h>

#include <cstdint>

namespace meshtrain::device {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;

constexpr size_t round_up(size_t value, size_t step) { return (value + step - 1) / step * step; }

}  // namespace

Arena::Arena(size_t capacity)
    : mapping_(::mmap(nullptr, round_up(capacity, kHugePage) + kHugePage, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)),
      capacity_(mapping_ == MAP_FAILED ? 0 : round_up(capacity, kHugePage)) {
  if (capacity_ == 0) return;
  const auto address = reinterpret_cast<uintptr_t>(mapping_);
  base_ = static_cast<char*>(mapping_) + (round_up(address, kHugePage) - address);
  ::madvise(base_, capacity_, MADV_HUGEPAGE);
}

Arena::~Arena() {
  if (mapping_ != MAP_FAILED) ::munmap(mapping_, capacity_ + kHugePage);
}

void* Arena::allocate(size_t bytes) {
  if (bytes == 0 || bytes > capacity_) return nullptr;
  const size_t size = round_up(bytes, kAlignment);
  const std::scoped_lock lock(mutex_);
  size_t offset = top_;
  if (const auto fit = holes_by_size_.lower_bound({size, 0}); fit != holes_by_size_.end()) {
    const size_t hole_size = fit->first;
    offset = fit->second;
    remove_hole(offset, hole_size);
    if (hole_size > size) add_hole(offset + size, hole_size - size);
  } else {
    const size_t needed = round_up(top_ + size, kHugePage);
    if (needed > capacity_) return nullptr;
    if (needed > writable_) {
      if (::mprotect(base_ + writable_, needed - writable_, PROT_READ | PROT_WRITE) != 0) {
        return nullptr;
      }
      writable_ = needed;
    }
    top_ += size;
  }
  size_in_use_at_.emplace(offset, size);
  return base_ + offset;
}

void Arena::release(void* address) {
  const std::scoped_lock lock(mutex_);
  size_t begin = static_cast<char*>(address) - base_;
  size_t end = begin + size_in_use_at_.extract(begin).mapped();
  if (const auto after = hole_size_at_.find(end); after != hole_size_at_.end()) {
    end += after->second;
    remove_hole(after->first, after->second);
  }
  if (auto before = hole_size_at_.lower_bound(begin); before != hole_size_at_.begin()) {
    --before;
    if (before->first + before->second == begin) {
      begin = before->first;
      remove_hole(before->first, before->second);
    }
  }
  if (end == top_) {
    top_ = begin;
  } else {
    add_hole(begin, end - begin);
  }
}

bool Arena::contains(const void* address) const {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(base_) < capacity_;
}

size_t Arena::high_water() const {
  const std::scoped_lock lock(mutex_);
  return writable_;
}

void Arena::add_hole(size_t offset, size_t size) {
  hole_size_at_.emplace(offset, size);
  holes_by_size_.emplace(size, offset);
}

void Arena::remove_hole(size_t offset, size_t size) {
  hole_size_at_.erase(offset);
  holes_by_size_.erase({size, offset});
}

}  // namespace meshtrain::device
