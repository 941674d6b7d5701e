#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "io/file.h"

// The record of a run's launches. docs/reference.md specifies its format.
namespace meshtrain::report {

constexpr const char* kLaunchesFile = "launches.jsonl";

/// The program and the processor, which together decide how a step rounds.
struct Build {
  bool operator==(const Build&) const = default;
  [[nodiscard]] std::string describe() const;

  std::string version;
  std::string commit;  ///< It is empty if the sources were not a git checkout.
  std::string libtorch;
  std::string instruction_set;
  std::string gpu;  ///< It is empty for a run on CPUs.
};

/// How and where a launch was started.
struct LaunchSite {
  std::vector<std::string> command;
  std::string directory;  ///< The relative paths of the command and the config start here.
  Build build;
  std::vector<std::string> hosts;  ///< Each host comes once, in the order of the ranks.
  int64_t ranks = 1;
  int64_t threads = 1;  ///< The threads of rank 0.
};

/// A source, a validation set or a task.
struct HashedData {
  std::string name;
  std::string path;
  int64_t size = 0;  ///< Its tokens, or a task's questions.
  std::string hash;
  std::optional<double> weight;
};

/// All that a launch read to train and to validate.
struct LaunchData {
  std::vector<HashedData> training;
  std::vector<HashedData> validation;
  std::vector<HashedData> tasks;
};

/// Returns the same text for the same contents and weights, whatever their names and paths are.
std::string contents_of(const std::vector<HashedData>& data, const char* unit = "token");

/// Where a launch's first weights came from.
struct LaunchStart {
  enum class Kind : uint8_t { kSeed, kResume, kRollback, kContinue, kWeights, kHuggingFace };

  /// Whether the launch went on from a checkpoint of its own run.
  [[nodiscard]] bool resumes() const { return kind == Kind::kResume || kind == Kind::kRollback; }

  Kind kind = Kind::kSeed;
  std::string path;
  std::string hash;  ///< Only weights from outside the run have one.
};

/// One start of a run's ranks.
struct Launch {
  /// A launch is open while it runs, and after a kill until the next launch finds it so.
  enum class Ending : uint8_t { kOpen, kFinished, kStopped, kFailed, kKilled };
  /// The launch of another run that `train --repeat` went through again.
  struct Original {
    std::string run;
    double timestamp = 0;
  };

  double timestamp = 0;   ///< The seconds since 1970, by which a launch is also known.
  int64_t from_step = 0;  ///< The last step that was done before it.
  /// For a launch that could not say so itself, this is the last step that it is known to have
  /// done.
  int64_t last_step = 0;
  Ending ending = Ending::kOpen;
  LaunchSite site;
  LaunchStart start;
  LaunchData data;
  std::optional<Original> repeats;
  std::string config;  ///< The resolved config, as TOML.
  /// The config in the checkpoint that it resumed, if no recorded launch has trained that step.
  std::string earlier_config;
};

/// Consecutive steps that still count, and that one launch trained. It refers into its `LaunchLog`.
struct LaunchSpan {
  int64_t from_step;  ///< The step before its first.
  int64_t last_step;
  const Launch* launch;     ///< It is null if these steps were trained without a record.
  std::string_view config;  ///< It is empty if it is not known.
};

/// A run's launches.jsonl. Each change replaces the file in one step.
class LaunchLog {
 public:
  /// Reads the file, which need not exist. It leaves out a last line that is cut short, and takes
  /// the last step of an open launch from the run's metrics.
  LaunchLog(io::Path file, const io::Path& metrics);
  /// Reads the launches of a dump folder.
  static LaunchLog of_run(const io::Path& folder);

  /// Returns which launch trained which of the steps that still count, in their order. A step
  /// counts unless a later launch has started from before it. Only the first span may have no
  /// steps, since the launch that began the run has made its first weights even then.
  [[nodiscard]] std::vector<LaunchSpan> spans() const;
  /// Returns the launch whose weights of `step` still count, or null.
  [[nodiscard]] const Launch* launch_of(int64_t step) const;
  /// Returns the last launch if it has not said how it ended, or null. A caller that knows of later
  /// steps than the metrics show may raise its `last_step`.
  [[nodiscard]] Launch* open_launch();

  // Only the holder of the dump folder's lock may call these.

  /// Notes that the launch before was killed, if it is still open, and adds this one.
  void append(const Launch& launch);
  /// Notes how the last launch has ended, unless that is known already.
  void end(Launch::Ending ending, int64_t last_step);

 private:
  /// The text keeps the fields of a later release, and all of a line that cannot be read.
  struct Line {
    std::string text;
    std::optional<Launch> launch;
  };

  void close_last_line(Launch::Ending ending, int64_t last_step);
  void write() const;

  io::Path file_;
  std::vector<Line> lines_;
};

}  // namespace meshtrain::report
