#pragma once

#include <array>
#include <cstdint>

#include "parallel/comm/axes.h"
#include "parallel/comm/world.h"

namespace meshtrain::report {

using parallel::Axis;
using parallel::AxisIndex;
using parallel::kAxes;
using enum parallel::AxisIndex;

using BytesByAxis = std::array<int64_t, kAxisCount>;

/// Returns what this rank has sent since the world was made.
inline BytesByAxis bytes_sent(const parallel::World& world) {
  BytesByAxis bytes{};
  for (size_t axis = 0; axis < kAxes.size(); ++axis) {
    bytes.at(axis) = world.traffic(kAxes.at(axis).groups).bytes_sent;
  }
  return bytes;
}

}  // namespace meshtrain::report
