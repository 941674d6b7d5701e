#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "kernels/host_device.h"

// What our GPU kernels are made of. A kernel is a struct of arguments, whose call operator does the
// work of one block of threads. It reaches those through
//   block.each(f)     each thread runs f(thread)
//   block.reduce(f)   the same, and all get the merge of the results
//   block.reduce_in_teams(size, f, use)
//                     the same within each team of that many threads, which then run
//                     use(thread, merge). The size is kThreads, or a power of two up to a warp's.
// so the host can run it too, as loops. Threads share data only through `reduce`.
namespace meshtrain::kernels::gpu {

constexpr int kThreads = 256;
constexpr int kWarpSize = 32;
constexpr int kPackSize = 8;
/// The number of values that a thread block processes per iteration.
constexpr int64_t kTurn = int64_t{kThreads} * kPackSize;

/// Returns how many threads share a row. A whole block on a narrow row would be mostly idle.
constexpr int team_size_for(int64_t width) {
  const auto packs = static_cast<uint64_t>((width + kPackSize - 1) / kPackSize);
  return packs > kWarpSize ? kThreads : static_cast<int>(std::bit_ceil(packs));
}

/// The values that a thread holds in registers at a time.
struct Pack {
  MESHTRAIN_HOST_DEVICE float& operator[](int i) { return values[i]; }
  MESHTRAIN_HOST_DEVICE float operator[](int i) const { return values[i]; }

  float values[kPackSize];
};

template <class Body>
MESHTRAIN_HOST_DEVICE void for_lanes(const Body& body) {
  MESHTRAIN_UNROLL
  for (int lane = 0; lane < kPackSize; ++lane) body(lane);
}

/// Calls `body(first, count)` for this thread's packs of [begin, end).
template <class Body>
MESHTRAIN_HOST_DEVICE void for_packs(int thread, int64_t begin, int64_t end, const Body& body) {
  for (int64_t first = begin + (int64_t{thread} * kPackSize); first < end; first += kTurn) {
    body(first, end - first < kPackSize ? static_cast<int>(end - first) : kPackSize);
  }
}

MESHTRAIN_HOST_DEVICE float from_bfloat16(uint32_t bits) {
  return std::bit_cast<float>(bits << 16);
}

/// To the nearest, ties to even.
MESHTRAIN_HOST_DEVICE uint32_t to_bfloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const bool is_nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
  return is_nan ? 0x7FC0U : (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16;
}

/// The unit of a vectorized 128-bit load or store.
struct alignas(16) [[gnu::may_alias]] Vector {
  uint32_t words[4];
};

/// A pointer to float32 or bfloat16 values. The branch on the dtype never diverges, so it is free
/// in a memory-bound kernel.
struct Values {
  MESHTRAIN_HOST_DEVICE explicit operator bool() const { return bytes != nullptr; }
  [[nodiscard]] MESHTRAIN_HOST_DEVICE Values from(int64_t index) const {
    return {bytes == nullptr ? nullptr : bytes + (index * (is_bfloat16 ? 2 : 4)), is_bfloat16};
  }

  [[nodiscard]] MESHTRAIN_HOST_DEVICE float get(int64_t index) const {
    return is_bfloat16 ? from_bfloat16(as<uint16_t>()[index]) : as<float>()[index];
  }
  MESHTRAIN_HOST_DEVICE void set(int64_t index, float value) const {
    if (is_bfloat16) {
      as<uint16_t>()[index] = static_cast<uint16_t>(to_bfloat16(value));
    } else {
      as<float>()[index] = value;
    }
  }
  /// Returns `value` rounded to this dtype.
  [[nodiscard]] MESHTRAIN_HOST_DEVICE float rounded(float value) const {
    return is_bfloat16 ? from_bfloat16(to_bfloat16(value)) : value;
  }

  /// Loads `count` values. The other lanes get `fill`, as all do if the pointer is null.
  [[nodiscard]] MESHTRAIN_HOST_DEVICE Pack load(int64_t first, int count, float fill = 0) const {
    Pack pack{};
    const Values start = from(first);
    if (!start.takes_vectors(count)) {
      for_lanes([&](int i) { pack[i] = bytes != nullptr && i < count ? start.get(i) : fill; });
    } else if (is_bfloat16) {
      const Vector vector = start.as<Vector>()[0];
      for_lanes([&](int i) { pack[i] = from_bfloat16(vector.words[i / 2] >> (i % 2 * 16)); });
    } else {
      const Vector vectors[2] = {start.as<Vector>()[0], start.as<Vector>()[1]};
      for_lanes([&](int i) { pack[i] = std::bit_cast<float>(vectors[i / 4].words[i % 4]); });
    }
    return pack;
  }

  MESHTRAIN_HOST_DEVICE void store(int64_t first, int count, const Pack& pack) const {
    const Values start = from(first);
    if (!start.takes_vectors(count)) {
      for_lanes([&](int i) {
        if (i < count) start.set(i, pack[i]);
      });
    } else if (is_bfloat16) {
      Vector vector{};
      for_lanes([&](int i) { vector.words[i / 2] |= to_bfloat16(pack[i]) << (i % 2 * 16); });
      start.as<Vector>()[0] = vector;
    } else {
      Vector vectors[2]{};
      for_lanes([&](int i) { vectors[i / 4].words[i % 4] = std::bit_cast<uint32_t>(pack[i]); });
      start.as<Vector>()[0] = vectors[0];
      start.as<Vector>()[1] = vectors[1];
    }
  }

  template <class T>
  [[nodiscard]] MESHTRAIN_HOST_DEVICE T* as() const {
    return reinterpret_cast<T*>(bytes);
  }
  [[nodiscard]] MESHTRAIN_HOST_DEVICE bool takes_vectors(int count) const {
    return bytes != nullptr && count == kPackSize &&
           reinterpret_cast<uintptr_t>(bytes) % sizeof(Vector) == 0;
  }

  char* bytes;
  bool is_bfloat16;
};

/// A row-major matrix with a row stride.
struct Matrix {
  MESHTRAIN_HOST_DEVICE Values operator[](int64_t row) const { return values.from(row * stride); }

  Values values;
  int64_t stride;
};

/// A partial sum, for `reduce`.
struct Sum {
  MESHTRAIN_HOST_DEVICE static Sum merge(Sum a, Sum b) { return {a.value + b.value}; }

  float value;
};

/// Emulates a thread block on the host. It reduces in a tree, as warp shuffles do.
struct HostBlock {
  template <class Body>
  void each(const Body& body) const {
    for (int thread = 0; thread < kThreads; ++thread) body(thread);
  }

  template <class Body>
  auto reduce(const Body& body) const {
    return merge_threads(0, kThreads, body);
  }

  template <class Body, class Use>
  void reduce_in_teams(int size, const Body& body, const Use& use) const {
    for (int first = 0; first < kThreads; first += size) {
      const auto merged = merge_threads(first, size, body);
      for (int thread = first; thread < first + size; ++thread) use(thread, merged);
    }
  }

  template <class Body>
  static auto merge_threads(int first, int count, const Body& body) -> decltype(body(0)) {
    using Part = decltype(body(0));
    Part parts[kThreads];
    parts[0] = body(first);
    for (int i = 1; i < count; ++i) parts[i] = body(first + i);
    for (int half = count / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) parts[i] = Part::merge(parts[i], parts[i + half]);
    }
    return parts[0];
  }

  int64_t index;
};

}  // namespace meshtrain::kernels::gpu
