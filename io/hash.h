#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace meshtrain::io {

/// XXH3, 64 bits. Checkpoints, initial values and the sample order depend on it.
uint64_t hash(std::string_view bytes, uint64_t seed = 0);

/// Sixteen lower-case hexadecimal digits.
std::string to_hex(uint64_t value);

}  // namespace meshtrain::io
