#pragma once

#include "job/job_spec.h"
#include "parallel/comm/world.h"
#include "trainer/process.h"

namespace meshtrain::trainer {

/// Runs one rank from start to end. Once any rank has a stop signal, all finish the step, save, and
/// return its number. A run that reaches its last step returns 0. After an exception the process
/// must exit, and `spec` and `world` must last until it does.
int train(const job::JobSpec& spec, parallel::World& world, const Process& process, const Log& log);

}  // namespace meshtrain::trainer
