#pragma once

#include <algorithm>
#include <memory>
#include <optional>

#include "checkpoint/keys.h"
#include "data/data_spec.h"
#include "job/run_keys.h"
#include "job/starting_point.h"
#include "job/step_spec.h"
#include "report/keys.h"
#include "report/launches.h"

namespace meshtrain::job {

struct Config;

/// A launch of another run, which `train --repeat` goes through again.
struct RepeatedLaunch {
  io::Path run;
  report::Launch launch;  ///< Its steps are those that still count.
};

/// A run that has passed every check that needs no ranks. `resolve_job` makes it, and nothing
/// changes it afterwards.
struct JobSpec {
  /// Returns the resolved config as the TOML that a checkpoint stores.
  [[nodiscard]] std::string config_text() const;
  /// A repeat stops where its original did, though its schedule may plan further.
  [[nodiscard]] int64_t last_step_of_launch() const {
    return repeats ? std::min(run.steps, repeats->launch.last_step) : run.steps;
  }

  StepSpec step;
  optim::Schedule schedule;
  data::DataSpec data;
  StartingPoint start;
  checkpoint::Attachments attachments;  ///< The files that each checkpoint carries.
  RunKeys run;
  HealthKeys health;
  checkpoint::CheckpointKeys checkpoints;
  report::MetricsKeys metrics;
  ProfilingKeys profiling;
  CommKeys comm;
  std::shared_ptr<const Config> resolved;  ///< Only job/ and apps/ can look inside.
  std::optional<RepeatedLaunch> repeats;
};

}  // namespace meshtrain::job
