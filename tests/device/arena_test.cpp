#include "device/arena.h"

#include <c10/core/CPUAllocator.h>

#include <cstring>

#include "device/memory.h"
#include "tests/support/checks.h"

namespace meshtrain::test {
namespace {

TEST(Arena, LiveBlocksNeverOverlapAndFreedOnesMerge) {
  device::Arena arena(size_t{64} << 20);
  void* const start = arena.allocate(1);
  arena.release(start);
  Random random(1);
  std::map<char*, size_t> live;
  for (int i = 0; i < 5000; ++i) {
    if (live.size() > 40 || (!live.empty() && random.coin())) {
      const auto victim =
          std::next(live.begin(), random.between(0, static_cast<int>(live.size()) - 1));
      arena.release(victim->first);
      live.erase(victim);
      continue;
    }
    const size_t size = random.between(1, 300000);
    auto* block = static_cast<char*>(arena.allocate(size));
    ASSERT_NE(block, nullptr);
    block[0] = block[size - 1] = 1;
    const auto [at, added] = live.emplace(block, size);
    ASSERT_TRUE(added);
    ASSERT_TRUE(std::next(at) == live.end() || block + size <= std::next(at)->first);
    ASSERT_TRUE(at == live.begin() || std::prev(at)->first + std::prev(at)->second <= block);
  }
  for (const auto& [block, size] : live) arena.release(block);
  EXPECT_EQ(arena.allocate(size_t{64} << 20), start);
  EXPECT_EQ(arena.allocate(1), nullptr);
}

TEST(Arena, ARepeatedPatternTakesNoNewMemory) {
  device::Arena arena(size_t{1} << 30);
  const auto step = [&] {
    Random random(2);
    std::vector<void*> kept;
    for (int i = 0; i < 100; ++i) {
      void* temporary = arena.allocate(random.between(1, 1 << 22));
      kept.push_back(arena.allocate(random.between(1, 1 << 20)));
      arena.release(temporary);
    }
    for (void* block : kept) arena.release(block);
    return arena.high_water();
  };
  const size_t first = step();
  EXPECT_GT(first, 0);
  EXPECT_EQ(step(), first);
}

TEST(Arena, LibTorchCanFreeABlockOfAnySizeByItsAddress) {
  device::reuse_freed_memory();
  c10::Allocator* const allocator = c10::GetCPUAllocator();
  c10::SetCPUAllocator(c10::GetDefaultCPUAllocator(), 1);  // for the tests that follow
  EXPECT_NO_THROW(allocator->raw_deallocate(allocator->raw_allocate(0)));
  EXPECT_NO_THROW(allocator->raw_deallocate(allocator->raw_allocate(100)));
  void* const large = allocator->raw_allocate(1 << 20);
  allocator->raw_deallocate(large);
  EXPECT_EQ(allocator->allocate(1 << 20).get(), large);
}

}  // namespace
}  // namespace meshtrain::test
