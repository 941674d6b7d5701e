#pragma once

#include "trainer/planning/estimate.h"

namespace meshtrain::trainer {

/// torchtitan's slowest published speed for Llama 3 8B on H100s, over our estimate for that run.
constexpr double kPublishedShareOfEstimate = 5762.0 / 10153;

/// What a whole run takes, without its validations, checkpoints and restarts.
struct Budget {
  Budget(const Estimate& estimate, const Machine& machine);

  double tokens = 0;
  double days = 0;
  double rank_hours = 0;
  int64_t checkpoint_bytes = 0;  ///< the weights and the optimizer's state
};

}  // namespace meshtrain::trainer
