#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "data/keys.h"
#include "diagnostics/log.h"
#include "io/file.h"

namespace meshtrain::report {

/// One line of a metrics file. A value that was logged as null or NaN is NaN.
struct LoggedStep {
  int64_t step = 0;
  std::optional<double> loss;
  std::optional<double> grad_norm;
};

/// One value of a per-step series.
struct Point {
  int64_t step;
  double value;
};
/// A series is in the order of its steps, and has each step once.
using Series = std::vector<Point>;

/// The config of a run, as plain values.
struct RunConfig {
  /// Returns the value of a key, or T's default if the key is unset.
  template <class T>
  [[nodiscard]] T get(std::string_view key) const {
    const auto found = std::ranges::find(keys, key, &io::Table::value_type::first);
    const T* value = found == keys.end() ? nullptr : found->second.get_if<T>();
    return value == nullptr ? T() : *value;
  }

  io::Table keys;  ///< Every key, by its full name.
  data::DataKeys data;
  data::ValidationKeys validation;
  std::string layout;
  bool is_resolved = false;  ///< Whether the run wrote this config itself.
};

/// Consecutive steps of a run that one launch has trained.
struct Phase {
  int64_t first_step = 1;
  int64_t last_step = 0;
  RunConfig config;
  /// The build and the hashes of the inputs, under the names that `history.h` gives them.
  std::map<std::string, std::string> recorded;
};

/// The logged metrics of one run, and its config.
struct RunLog {
  /// Returns an empty series if the field was never logged.
  [[nodiscard]] Series values_of(const std::string& field) const;
  [[nodiscard]] std::optional<double> last_of(const std::string& field) const;
  /// Returns how many steps the run has taken, logged or not.
  [[nodiscard]] int64_t last_step() const { return steps.empty() ? 0 : steps.back().step; }
  /// Returns the last step that the run was sure to log a loss for, or 0 if that is unknown.
  [[nodiscard]] int64_t planned_steps() const;

  std::string name;
  io::Path config_file;                  ///< It is empty for another trainer's log.
  std::optional<RunConfig> config;       ///< That of the last launch.
  std::vector<Phase> phases;             ///< It is empty if the launches were not recorded.
  std::vector<LoggedStep> steps;         ///< The steps with a loss, in order and each once.
  std::map<std::string, Series> series;  ///< Every numeric field, of lines without a loss too.

  // A race of layouts knows these besides.
  std::optional<std::string> failure;  ///< Why the run failed or could not start.
  std::optional<double> estimated_job_wps;
  std::string flags;  ///< What to add to the config to train as this run did.
};

/// A spike, a skipped step, the start of a stage, or a change between launches.
struct Event {
  int64_t step;
  std::string what;
  bool is_stage = false;
  size_t run = 0;  ///< The run whose step it is, by its place in the comparison.
};

/// Returns a run's events in the order of their steps.
std::vector<Event> events_of(const RunLog& log);

/// Reads a dump folder or a JSON Lines file. If a step was logged twice, the later line wins.
/// It finds the `config_file`, but leaves it to the caller to parse that into `config`.
RunLog read_run(const io::Path& path, const Log& log);

}  // namespace meshtrain::report
