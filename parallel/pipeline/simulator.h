#pragma once

#include "parallel/pipeline/schedule.h"

namespace meshtrain::parallel {

/// A schedule's pipeline bubble and peak number of in-flight micro-batches.
struct Simulation {
  double bubble;  ///< the share of the ranks' time that is idle
  int most_held;  ///< the most micro-batches, over all its stages, that a rank keeps at once
};

/// What a stage's first forward or backward does, unless the schedule's warm-up has run it.
enum class FirstLaunch : uint8_t {
  kRuns,
  kWaitsForTransfers,  ///< blocks on the rank's posted transfers, as lazy CUDA loading may
};

/// Plays a schedule in which a forward, an input backward and a weight backward of any stage each
/// take the same time, and transfers none. Sends meet receives in order on each channel, as in
/// NCCL. Throws if that pairs the wrong two, if the ranks deadlock, or if work is left undone.
Simulation simulate(const Schedule& schedule, FirstLaunch first_launch = FirstLaunch::kRuns);

}  // namespace meshtrain::parallel
