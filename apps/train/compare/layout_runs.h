#pragma once

#include <string>
#include <vector>

#include "parallel/launch/launcher.h"
#include "trainer/config/config.h"

namespace meshtrain::app {

/// One config per layout, each with a dump folder of its own and all with the same global batch.
/// It refuses a layout that cannot run, before any has.
std::vector<trainer::Config> configs_for_layouts(const trainer::Config& config,
                                                 const std::vector<std::string>& layouts);

/// The run's log goes to standard error.
parallel::Outcome run_layout(const trainer::Config& config);

}  // namespace meshtrain::app
