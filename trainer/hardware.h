#pragma once

#include <c10/core/ScalarType.h>

#include "diagnostics/log.h"
#include "parallel/comm/group.h"
#include "trainer/config/config.h"

namespace meshtrain::trainer {

struct Hardware {
  c10::ScalarType compute_dtype;
  double peak_flops;  ///< this rank's share
};

/// Takes this rank's share of the cores, has memory reused, and agrees on a dtype with the others.
Hardware set_up_hardware(const Config& config, int ranks_on_this_machine,
                         const parallel::Group& everyone, const Log& log);

}  // namespace meshtrain::trainer
