#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "data/corpus.h"
#include "data/sample_order.h"

namespace meshtrain::data {

/// Which source each of a run's samples comes from. Sources take turns evenly, so any stretch of
/// the run holds each in its proportion. Like SampleOrder it is a function, with no state.
class Interleaving {
 public:
  struct Turn {
    size_t source;
    int64_t earlier_turns;  ///< of that source
  };

  /// The weights are positive. The seed shifts the pattern.
  Interleaving(const std::vector<double>& weights, std::optional<uint64_t> seed);

  [[nodiscard]] Turn turn_at(int64_t position) const;
  /// How many of the first `positions` each source has.
  [[nodiscard]] std::vector<int64_t> counts(int64_t positions) const;

 private:
  /// A source's part of the positions that the sources before it have left, in units of 2^-53.
  struct Share {
    [[nodiscard]] int64_t of_first(int64_t positions) const;

    uint64_t size;
    uint64_t phase;
  };

  std::vector<Share> shares_;
};

/// The endless sequence of samples that a run trains on. Each source goes through epochs of its
/// own.
class Mixture {
 public:
  /// Without a seed, each source's samples come in the order of its files.
  Mixture(std::vector<Corpus> sources, const std::vector<double>& weights,
          std::optional<uint64_t> seed);

  void read(int64_t position, std::span<int64_t> into) const;
  /// How often the first `positions` go through each source.
  [[nodiscard]] std::vector<double> epochs(int64_t positions) const;

 private:
  std::vector<Corpus> sources_;
  std::vector<SampleOrder> orders_;
  Interleaving interleaving_;
};

}  // namespace meshtrain::data
