#pragma once

#include "trainer/planning/machine.h"
#include "trainer/planning/rank_replay.h"
#include "trainer/setup/layout.h"

namespace meshtrain::trainer {

/// How long a rank takes for a step with those counts. No count that grows can shorten it.
double seconds_of(const RankStep& rank, double bubble, const Layout& layout,
                  const Machine& machine);

/// An allocator leaves gaps.
constexpr double kUsableShareOfMemory = 0.95;

}  // namespace meshtrain::trainer
