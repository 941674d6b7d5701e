#pragma once

#include <optional>
#include <string>
#include <vector>

#include "apps/train/compare/run_log.h"

namespace meshtrain::app {

constexpr double kFloat32Tolerance = 1e-4;
constexpr double kBfloat16Tolerance = 5e-2;

struct Point {
  int64_t step;
  double value;
};

/// A run beside the first one.
struct RunSummary {
  [[nodiscard]] bool passes() const { return !loss_differences.empty() && !first_step_beyond; }

  RunLog log;
  std::vector<Point> loss_differences;  ///< absolute, at each step that both logged
  std::optional<double> worst_loss_difference;
  std::optional<double> worst_grad_norm_difference;  ///< relative
  /// A loss or norm that is not finite is beyond any tolerance, even at a step of this run alone.
  std::optional<int64_t> first_step_beyond;
  // Medians, without the steps that warm up.
  std::optional<double> wps;
  std::optional<double> mfu;
  std::optional<double> memory_gib;  ///< the peak
};

struct DifferingKey {
  std::string key;
  std::vector<std::string> values;  ///< one per run
};

struct Comparison {
  [[nodiscard]] bool passes() const;
  /// In one sentence.
  [[nodiscard]] std::string verdict() const;

  double tolerance;
  std::vector<RunSummary> runs;
  std::vector<DifferingKey> differing_keys;
};

/// Without a tolerance it takes bfloat16's if any run computed in that, and otherwise float32's.
Comparison compare_runs(std::vector<RunLog> logs, std::optional<double> tolerance);

}  // namespace meshtrain::app
