#pragma once

#include "parallel/comm/group.h"
#include "trainer/setup/job.h"

namespace meshtrain::trainer {

/// Each rank prepares its job from its own machine's program and files. All of them refuse to go
/// on, naming a rank and the difference, unless they have the same version, config, data and
/// checkpoints.
void check_ranks_agree(const Job& job, const std::string& version, const parallel::Group& everyone);

}  // namespace meshtrain::trainer
