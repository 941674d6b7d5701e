#pragma once

#include <cstdint>

#include "trainer/step/engine.h"
#include "trainer/setup/job.h"

namespace meshtrain::trainer {

struct Progress {
  int64_t step = 0;  ///< the last that is done
  int64_t tokens_seen = 0;
};

/// Gives the engine its state from the job's starting point. If any rank finds a checkpoint
/// damaged, all go on to the one before it.
Progress restore(const Job& job, Engine& engine, const parallel::Group& everyone, const Log& log);

}  // namespace meshtrain::trainer
