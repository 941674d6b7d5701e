#pragma once

#include "parallel/pipeline/schedule.h"

namespace meshtrain::parallel {

struct Simulation {
  double bubble;  ///< the share of the ranks' time that is idle
  int most_held;  ///< the most micro-batches, over all its stages, that a rank keeps at once
};

/// Plays a schedule in which a forward, an input backward and a weight backward of any stage each
/// take the same time, and transfers none. Sends meet receives in order on each channel, as in
/// NCCL. Throws if that pairs the wrong two, if the ranks deadlock, or if work is left undone.
Simulation simulate(const Schedule& schedule);

}  // namespace meshtrain::parallel
