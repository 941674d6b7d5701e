#pragma once

#include <cstdint>
#include <optional>

namespace meshtrain::data {

/// The endless sequence in which a run takes its samples. Each epoch holds every sample once. It is
/// a function and not a table, so a count of samples taken is all the state that a loader has.
class SampleOrder {
 public:
  /// Without a seed, samples come in the order of the file.
  SampleOrder(int64_t samples, std::optional<uint64_t> seed) : samples_(samples), seed_(seed) {}

  [[nodiscard]] int64_t sample_at(int64_t position) const;

 private:
  int64_t samples_;
  std::optional<uint64_t> seed_;
};

}  // namespace meshtrain::data
