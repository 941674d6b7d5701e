#pragma once

#include <functional>

#include "parallel/comm/world.h"
#include "trainer/setup/job.h"
#include "trainer/setup/process.h"

namespace meshtrain::trainer {

/// Runs one rank from start to end. Once any rank has a stop signal, all finish the step, save, and
/// return its number. A run that reaches its last step returns 0. After an exception the process
/// must exit, and `job` and `world` must last until it does.
int train(const Job& job, parallel::World& world, const Process& process, const Log& log);

}  // namespace meshtrain::trainer
