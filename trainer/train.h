#pragma once

#include <functional>

#include "parallel/comm/world.h"
#include "trainer/job.h"

namespace meshtrain::trainer {

/// One rank's whole run. Once `stop_signal` gives a signal's number on any rank, all finish the
/// step, save, and return that number. A run that reaches its last step returns 0. After an
/// exception the process must exit, and `job` and `world` must last until it does.
int train(const Job& job, parallel::World& world, int ranks_on_this_machine,
          const std::function<int()>& stop_signal, const Log& log);

}  // namespace meshtrain::trainer
