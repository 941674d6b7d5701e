#pragma once

#include <optional>
#include <string>
#include <vector>

#include "report/compare/history.h"
#include "report/compare/run_log.h"
#include "report/compare/speed.h"

namespace meshtrain::report {

constexpr double kFloat32Tolerance = 1e-4;
constexpr double kBfloat16Tolerance = 5e-2;

/// A run's metrics, and its differences from the first run, which is the baseline.
struct RunSummary {
  [[nodiscard]] bool passes() const { return agrees() && !ends_early(); }
  /// Whether the run agrees with the baseline at the steps that both logged.
  [[nodiscard]] bool agrees() const { return !loss_differences.empty() && !first_step_beyond; }
  [[nodiscard]] bool ends_early() const { return log.last_step() < expected_steps; }

  RunLog log;
  size_t place_given = 0;               ///< Its index among all runs, those that failed too.
  int64_t expected_steps = 0;           ///< What its config plans, or the longest log has.
  std::vector<Point> loss_differences;  ///< absolute, at each step that both logged
  std::optional<double> worst_loss_difference;
  std::optional<double> worst_grad_norm_difference;  ///< relative
  /// The first step outside the tolerance. A non-finite loss or gradient norm always is, even at a
  /// step that the baseline did not log.
  std::optional<int64_t> first_step_beyond;
  /// The first step whose loss, gradient norm or validation loss has other bits.
  std::optional<int64_t> first_different_step;
  std::optional<int64_t> last_same_step;  ///< The last shared step before any differs.
  Speed speed;
  std::optional<double> memory_gib;  ///< the peak
  int64_t peak_memory_step = 0;
  std::optional<double> recent_loss;  ///< the mean over the last tenth of the logged steps
};

/// The result of `meshtrain compare`.
struct Comparison {
  enum class Kind : uint8_t {
    kParity,    ///< the runs should be the same
    kAblation,  ///< they differ in more than their layout
    kReport,    ///< there is only one run
  };

  /// Whether all runs have a validation loss. If not, an ablation goes by the recent training loss.
  [[nodiscard]] bool ranks_by_validation() const;
  [[nodiscard]] bool is_ranked() const { return kind == Kind::kAblation && why_unranked.empty(); }
  /// Returns the loss that a run is ranked by, or NaN if it has none.
  [[nodiscard]] double score_of(const RunSummary& run) const;
  [[nodiscard]] bool passes() const;
  [[nodiscard]] bool is_bit_identical() const;
  [[nodiscard]] bool has_failure() const { return !failed.empty(); }
  /// Returns each run's last folder, or its full name if two runs' last folders are alike.
  [[nodiscard]] std::vector<std::string> short_names() const;

  double tolerance;
  std::vector<RunSummary> runs;    ///< It is empty only if all runs have failed.
  std::vector<RunSummary> failed;  ///< These take no part in the comparison.
  std::optional<size_t> fastest;   ///< The one of `runs` with the most `job_wps` that passes.
  std::vector<DifferingKey> differing_keys;
  Kind kind = Kind::kParity;
  std::string why_unranked;   ///< Why an ablation's losses measure different things, if so.
  std::vector<size_t> order;  ///< The runs' order in a table, the best first if they are ranked.
};

/// Whether a key can change what a run learns, beyond rounding.
bool changes_training(const std::string& key);

/// Compares each run with the first that has not failed. The default tolerance is bfloat16's if any
/// run used bfloat16, and otherwise float32's.
Comparison compare_runs(std::vector<RunLog> logs, std::optional<double> tolerance);

}  // namespace meshtrain::report
