#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "parallel/comm/ledger.h"
#include "report/sink.h"

namespace meshtrain::report {

/// A rank's peak of memory, in bytes by kind.
struct Memory {
  [[nodiscard]] double total() const {
    return weights + gradients + optimizer + activations + runtime;
  }

  double weights = 0;
  double gradients = 0;
  double optimizer = 0;
  double activations = 0;  ///< all other tensors, so the buffers of collectives too
  double runtime = 0;      ///< what holds no tensor
};

/// What some steps have cost one rank. It travels as its bytes.
struct RankCosts {
  parallel::Times times;
  Memory memory;
};

/// Some steps, as rank 0's clock saw them.
struct TimedSteps {
  int64_t count = 0;
  int64_t tokens = 0;
  double seconds = 0;
};

/// What the steps since the last line of metrics have cost the run. A stage is a pipeline rank.
struct Costs {
  /// Fills in all that follows from the ranks' costs, which are in order and all cover `steps`.
  void summarize(std::span<const RankCosts> all, int pipeline_ranks);
  /// Adds the fields that say where the time and the memory went.
  void append_to(Row& row) const;
  /// Returns the same for the log. `stage_names` has an entry for each stage.
  [[nodiscard]] std::vector<std::string> describe(std::span<const std::string> stage_names) const;
  [[nodiscard]] double step_seconds() const {
    return steps.seconds / static_cast<double>(steps.count);
  }

  TimedSteps steps;
  TimedSteps startup;  ///< those of them that load libraries and fill caches
  double max_step_seconds = 0;
  double timestamp = 0;  ///< the end of the last step, in seconds since 1970

  // From here on, times are the means of one step.

  /// Each stage has the times of its slowest rank, which sets its pace, and the memory of its
  /// fullest. A mean over the ranks would hide one rank's delay among the others' waits for it.
  std::vector<RankCosts> stages;
  RankCosts run;  ///< the mean of the stages' times, and the memory of the fullest
  double most_data_wait = 0;
  double most_comm_wait = 0;
  int ranks = 1;
  int slowest_rank = 0;
  std::string slowest_host;
  double slowest_busy = 0;
  double median_busy = 0;
};

}  // namespace meshtrain::report
