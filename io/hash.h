#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace meshtrain::io {

/// Returns the 64-bit XXH3 hash. Changing it would invalidate checkpoints, and change the initial
/// weights and the sample order.
uint64_t hash(std::string_view bytes, uint64_t seed = 0);

/// Formats `value` as 16 lower-case hexadecimal digits.
std::string to_hex(uint64_t value);

}  // namespace meshtrain::io
