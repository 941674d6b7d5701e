#pragma once

#include <vector>

#include "job/step_spec.h"
#include "planner/machine.h"
#include "planner/rank_replay.h"

namespace meshtrain::planner {

/// An axis of degree 1 has no process groups.
constexpr int groups_for(int degree, int groups) { return degree > 1 ? groups : 0; }
/// Counts the process groups of a rank in a model without experts or tied weights.
int dense_groups(const job::Layout& layout, int stages);

/// The bytes and FLOPs of a step, which do not depend on the speed of the hardware.
struct StepCounts {
  /// Counting takes no time that grows with the number of ranks, and allocates no tensor.
  /// Of a unit whose code is not run, only the least of its activations is counted.
  static StepCounts of(const job::StepSpec& spec, c10::ScalarType dtype, UnitCode code);

  /// Returns the pipeline rank with the highest peak of memory.
  [[nodiscard]] const RankStep& fullest() const;
  /// Returns, for each axis, the most that any stage sends.
  [[nodiscard]] BytesByAxis most_sent() const;

  int64_t parameters = 0;
  int64_t flops_per_token = 0;
  double bubble = 0;
  std::vector<RankStep> stages;  ///< by pipeline rank
  int groups = 0;  ///< The most process groups that a rank is in. Each has a communicator.
  /// The kinds of unit that could not run without data, and why. Their activations and their
  /// tensor- and context-parallel traffic are missing from the counts.
  std::map<std::string, std::string> uncosted;
  int64_t active_parameters = 0;  ///< The parameters that one token uses.
};

/// A run's memory and speed on a Machine.
struct Estimate {
  static Estimate of(job::StepSpec spec, const Machine& machine,
                     UnitCode code = UnitCode::kAlwaysRun);

  [[nodiscard]] double job_tokens_per_second() const {
    return tokens_per_second * spec.mesh.layout.world_size();
  }
  /// Returns how long the same step would take on a machine with other rates.
  [[nodiscard]] double step_seconds_on(const Machine& machine) const;

  job::StepSpec spec;  ///< It has the device of the machine.
  StepCounts counts;
  double memory_bytes = 0;  ///< the peak over ranks: tensors, and the runtime
  bool fits = false;
  double step_seconds = 0;
  double tokens_per_second = 0;  ///< of one rank
  double mfu = 0;                ///< in percent
  double runtime_bytes = 0;      ///< what is not tensors, NCCL's buffers included
};

}  // namespace meshtrain::planner
