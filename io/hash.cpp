#include "io/hash.h"

#include <xxhash.h>

#include <iomanip>

#include "diagnostics/text.h"

namespace meshtrain::io {

uint64_t hash(std::string_view bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

std::string to_hex(uint64_t value) {
  return concat(std::hex, std::setfill('0'), std::setw(16), value);
}

}  // namespace meshtrain::io
