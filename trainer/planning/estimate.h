#pragma once

#include <vector>

#include "trainer/setup/layout.h"
#include "trainer/planning/machine.h"
#include "trainer/planning/rank_replay.h"

namespace meshtrain::trainer {

/// What follows from a resolved config, whatever the speed of the hardware.
struct StepCounts {
  /// Takes no time that grows with the number of ranks, and allocates no tensor.
  static StepCounts of(const Config& config, c10::ScalarType dtype);

  [[nodiscard]] const RankStep& fullest() const;
  /// For each axis, the most of any stage.
  [[nodiscard]] BytesByAxis most_sent() const;

  int64_t parameters = 0;
  int64_t flops_per_token = 0;
  double bubble = 0;
  std::vector<RankStep> stages;  ///< by pipeline rank
  int groups = 0;  ///< the most that a rank is in, each with a communicator of its own
};

struct Estimate {
  static Estimate of(const Config& config, const Machine& machine);

  Config config;
  StepCounts counts;
  double memory_bytes = 0;  ///< the fullest rank's tensors, and the runtime
  bool fits = false;
  double step_seconds = 0;
  double tokens_per_second = 0;  ///< of one rank
  double mfu = 0;                ///< in percent
  double runtime_bytes = 0;      ///< what is not tensors, NCCL's buffers included
};

/// The layouts of that many ranks that fit, the fastest first. Of `config`, the model's sizes are
/// resolved and the layout is not. A layout that fits only so has every block recomputed.
std::vector<Estimate> search_layouts(const Config& config, int world_size, const Machine& machine);

}  // namespace meshtrain::trainer
