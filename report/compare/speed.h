#pragma once

#include <map>
#include <optional>
#include <string>

#include "report/compare/run_log.h"

namespace meshtrain::report {

/// The pace of a run over all its steps but the first two of each launch, which generate kernels
/// and page in memory. Every second counts, so a stall lowers it.
class Speed {
 public:
  Speed() = default;
  explicit Speed(const RunLog& log);

  /// Returns the mean of a rate of the log, such as `wps` or `mfu`.
  [[nodiscard]] std::optional<double> mean_rate(const Series& rate) const;
  /// Returns the mean of a time that the log gives for one step, such as `seconds/compute`.
  [[nodiscard]] std::optional<double> mean_time(const Series& seconds) const;

  std::optional<double> job_wps;  ///< The tokens a second of all ranks.
  /// The standard deviation of `job_wps` between the log's lines. It takes two lines.
  std::optional<double> job_wps_spread;

 private:
  /// The steps that one line of the log covers, without those that warm up.
  struct Interval {
    double steps = 1;
    double seconds = 1;
    double tokens = 0;  ///< It is 0 if the log does not say.
    // Multiplying a line's value by one of these leaves out the steps that warm up.
    double rate_factor = 1;
    double time_factor = 1;
  };

  void add_intervals(const RunLog& log, bool without_startup);
  void find_job_wps();

  std::map<int64_t, Interval> intervals_;  ///< by the step of the line
};

/// Returns the seconds of training up to each logged step. Unlike timestamps, they leave out
/// validation, saving and the time between launches.
Series training_seconds(const RunLog& log);

}  // namespace meshtrain::report
