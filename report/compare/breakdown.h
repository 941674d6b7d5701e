#pragma once

#include <string>
#include <utility>
#include <vector>

#include "report/compare/comparison.h"

// Where the runs' time and memory go, by kind.
namespace meshtrain::report {

/// The amounts of one run, or of one of its pipeline stages.
struct Breakdown {
  [[nodiscard]] double total() const;
  /// Returns 0 for a kind that it does not have.
  [[nodiscard]] double amount_of(const std::string& kind) const;

  size_t run;
  std::optional<int> stage;
  std::vector<std::pair<std::string, double>> amounts;
};

/// Each of these returns a breakdown for each run that has logged one, followed by those of its
/// stages. The runs are in the order of the comparison's table.
std::vector<Breakdown> step_seconds_by_part(const Comparison& comparison);
std::vector<Breakdown> peak_gib_by_kind(const Comparison& comparison);

/// Returns every kind that any of the breakdowns has, in the order in which they are shown.
std::vector<std::string> kinds_of(const std::vector<Breakdown>& breakdowns);

}  // namespace meshtrain::report
