#pragma once

#include <functional>

#include "parallel/comm/world.h"
#include "trainer/setup/job.h"

namespace meshtrain::trainer {

/// The process that a rank runs in.
struct Process {
  c10::Device device;
  int ranks_on_this_machine;
  std::string version;
  std::function<int()> stop_signal;  ///< the number of one that has come, or 0
};

/// One rank's whole run. Once any rank has a stop signal, all finish the step, save, and return its
/// number. A run that reaches its last step returns 0. After an exception the process must exit,
/// and `job` and `world` must last until it does.
int train(const Job& job, parallel::World& world, const Process& process, const Log& log);

}  // namespace meshtrain::trainer
