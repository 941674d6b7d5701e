#pragma once

#include "apps/train/commands.h"

namespace meshtrain::app {

/// Trains the config on each layout in turn, and compares the runs. Every process that a launcher
/// has started calls it. The first prints the report, and all return its status.
int run_race(const CompareOptions& options);

}  // namespace meshtrain::app
