#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/safe_numerics.h>

#include <algorithm>
#include <optional>

#include "parallel/dtensor/spec.h"

namespace meshtrain::checkpoint {

/// The size of a tensor whose shape comes from a file. Returns nothing if a dimension is negative,
/// or if the shape is too large to be real.
inline std::optional<int64_t> tensor_bytes(const parallel::Shape& shape, c10::ScalarType dtype) {
  constexpr uint64_t kMostBytes = uint64_t{1} << 58;
  // Zeros are left out, so that an empty tensor cannot hide dimensions whose strides overflow.
  uint64_t bytes = c10::elementSize(dtype);
  for (const int64_t size : shape) {
    if (size < 0 || c10::mul_overflows(bytes, std::max<uint64_t>(size, 1), &bytes)) return {};
  }
  if (bytes >= kMostBytes) return {};
  return std::ranges::count(shape, 0) > 0 ? 0 : static_cast<int64_t>(bytes);
}

}  // namespace meshtrain::checkpoint
