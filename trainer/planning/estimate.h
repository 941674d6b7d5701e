#pragma once

#include <vector>

#include "parallel/pipeline/pipeline.h"
#include "trainer/planning/machine.h"
#include "trainer/planning/rank_replay.h"
#include "trainer/setup/layout.h"
#include "trainer/setup/resolve_layout.h"

namespace meshtrain::trainer {

/// What follows from a resolved config, whatever the speed of the hardware.
struct StepCounts {
  /// Takes no time that grows with the number of ranks, and allocates no tensor.
  static StepCounts of(const Config& config, c10::ScalarType dtype);
  /// For the check before a launch. It does not run a registered family's code on meta tensors,
  /// where that could crash, and so counts only the least that its activations take.
  static StepCounts at_launch(const Config& config, c10::ScalarType dtype);

  /// The pipeline rank with the highest peak of memory.
  [[nodiscard]] const RankStep& fullest() const;
  /// For each axis, the most of any stage.
  [[nodiscard]] BytesByAxis most_sent() const;

  int64_t parameters = 0;
  int64_t flops_per_token = 0;
  double bubble = 0;
  std::vector<RankStep> stages;  ///< by pipeline rank
  int groups = 0;  ///< the most that a rank is in, each with a communicator of its own
  /// The kinds of unit that could not be priced, and why. Their activations and their tensor- and
  /// context-parallel traffic are missing from the counts.
  std::map<std::string, std::string> unpriced;
  int64_t active_parameters = 0;  ///< those that a token uses
};

/// The activations of a rank that validates on a set of that many samples, at their peak.
int64_t validation_peak_bytes(const Config& config, int64_t samples, c10::ScalarType dtype);

/// A run's memory and speed on a Machine.
struct Estimate {
  static Estimate of(const Config& config, const Machine& machine);

  Config config;
  StepCounts counts;
  double memory_bytes = 0;  ///< the peak over ranks: tensors, and the runtime
  bool fits = false;
  double step_seconds = 0;
  double tokens_per_second = 0;  ///< of one rank
  double mfu = 0;                ///< in percent
  double runtime_bytes = 0;      ///< what is not tensors, NCCL's buffers included
};

/// Some layouts of that many ranks that fit, the fastest first, each with its local batch, pipeline
/// schedule and activation checkpointing. Of `config`, the model's sizes are resolved and the
/// layout is not.
std::vector<Estimate> search_layouts(const Config& config, int world_size, const Machine& machine);

}  // namespace meshtrain::trainer
