#pragma once

#include <functional>
#include <string>
#include <vector>

#include "planner/estimate.h"

namespace meshtrain::planner {

/// Writes what `meshtrain plan` prints, for one estimate or for the ranking of a search.
struct Printer {
  [[nodiscard]] std::string text(const Estimate& estimate) const;
  [[nodiscard]] std::string json(const Estimate& estimate) const;
  [[nodiscard]] std::string text(const std::vector<Estimate>& ranking) const;
  [[nodiscard]] std::string json(const std::vector<Estimate>& ranking) const;

  Machine machine;
  int64_t steps;
  /// Returns the flags that turn the user's config into that mesh.
  std::function<std::string(const job::MeshSpec&)> flags_for;
};

/// Returns a line on the layers, time and memory of each pipeline rank of a run that is about to
/// start on this machine, or none if it has no pipeline.
std::vector<std::string> stage_lines(const job::StepSpec& spec, int ranks_on_this_machine);

}  // namespace meshtrain::planner
