#pragma once

#include <functional>
#include <string>
#include <vector>

#include "report/compare/run_log.h"

// What changed within a run from launch to launch, and what differs between runs.
namespace meshtrain::report {

// These stand among the config's keys, for what a launch has recorded beside them.
constexpr const char* kTrainingData = "training data";
constexpr const char* kValidationData = "validation data";
constexpr const char* kTaskData = "task data";
constexpr const char* kStartingWeights = "starting weights";
constexpr const char* kBuild = "build";

/// Parses a recorded config. `origin` names the text in errors.
using ConfigParser = std::function<RunConfig(std::string_view toml, const std::string& origin)>;

/// Fills in `run.phases` from the launches beside the run's config, which `run` must have already.
/// A run without recorded launches gets none.
void read_phases(RunLog& run, const ConfigParser& parse, const Log& log);

/// Whether the key says where an input lies whose contents each launch records by a hash.
bool names_hashed_input(const std::string& key);

/// A key that took another value within a run.
struct Change {
  int64_t step;  ///< The first step with the new value.
  std::string key;
  std::string before;
  std::string after;
};

std::vector<Change> changes_in(const RunLog& run);
/// Returns an event for each step with changes. `index` is the run's place in the comparison.
std::vector<Event> change_events(const RunLog& run, size_t index);

/// A key whose values differ between the runs.
struct DifferingKey {
  std::string key;
  /// There is one for each run, as in "0.003, then 0.001 from step 5" if it changed in that run.
  std::vector<std::string> values;
  /// Whether the key only says where an input lies, and the input's hashes are compared instead.
  bool is_location = false;
};

std::vector<DifferingKey> differing_keys(const std::vector<RunLog>& runs);

/// Returns what the run's last steps had for one of the names above, or nothing if it is unknown.
std::optional<std::string> last_recorded(const RunLog& run, const std::string& name);

}  // namespace meshtrain::report
