#pragma once

#include "io/file.h"
#include "planner/estimate.h"

namespace meshtrain::planner {

/// A run that `meshtrain compare` has timed, with the planner's estimate of it.
struct TimedLayout {
  const Estimate* estimate;
  double job_wps;
};

/// What `meshtrain check` or `meshtrain compare` has measured. The rates are per second, and 0 is
/// unknown. `check` gives their medians over the ranks. `compare` gives the speed of whole runs,
/// and the rates that its estimates assumed, since a CPU's are found anew by each command.
struct Calibration {
  struct Run {
    job::Layout layout;
    double job_wps = 0;
    double estimated_job_wps = 0;  ///< at the rates of the calibration
  };

  /// Reads the output of `check --json`, or that of `compare --json` for a config.
  static Calibration read(const io::Path& file);
  /// The runs are of one model, and `machine` has not been calibrated with runs.
  static Calibration of_runs(const Machine& machine, const std::vector<TimedLayout>& timed);
  /// Returns the object that those commands print as `measured`.
  [[nodiscard]] std::string to_json() const;

  /// Replaces the machine's assumed rates. Attention keeps its ratio to the GEMMs. A timed layout
  /// keeps its own speed only for the model that was timed, which its parameters identify.
  void apply_to(Machine& machine, int64_t planned_parameters) const;

  std::string device;  ///< "cpu", or the GPU's name
  std::string dtype;
  double gemm_flops = 0;
  double link_bytes = 0;
  double network_bytes = 0;
  double memory_bytes = 0;
  int64_t parameters = 0;  ///< of the model in `runs`
  std::vector<Run> runs;
};

}  // namespace meshtrain::planner
