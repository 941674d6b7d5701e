#pragma once

#include "parallel/comm/group.h"
#include "report/launches.h"
#include "trainer/process.h"

namespace meshtrain::trainer {

/// Says how and where the ranks were started. All ranks call it, once the hardware is set up, and
/// only rank 0 gets the hosts.
report::LaunchSite launch_site(const Process& process, const parallel::Group& world_group);

}  // namespace meshtrain::trainer
