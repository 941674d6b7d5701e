#pragma once

#include <cstdint>

#include "trainer/setup/job.h"
#include "trainer/step/engine.h"

namespace meshtrain::trainer {

/// Gives the engine its state from the job's starting point. If any rank finds a checkpoint
/// damaged, all go on to the one before it.
Progress restore(const Job& job, Engine& engine, const parallel::Group& everyone, const Log& log);

}  // namespace meshtrain::trainer
