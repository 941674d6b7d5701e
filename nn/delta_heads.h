#pragma once

#include <cstdint>

namespace meshtrain::nn {

/// The heads of a Gated DeltaNet. Consecutive value heads share one head of queries and keys, so
/// `key` divides `value`.
struct DeltaHeads {
  [[nodiscard]] int64_t group() const { return value / key; }
  [[nodiscard]] int64_t key_width() const { return key * key_dim; }
  [[nodiscard]] int64_t value_width() const { return value * value_dim; }

  int64_t key;
  int64_t value;
  int64_t key_dim;
  int64_t value_dim;
};

}  // namespace meshtrain::nn
