#pragma once

#include <cstdint>

#include "optim/schedule.h"
#include "trainer/config/config.h"
#include "trainer/step/engine.h"

// Translates a resolved config into the few options that each class of a run takes. The
// constructors that take a Config are defined here too, so nothing in step/ reads one to be built.
namespace meshtrain::trainer {

optim::Schedule schedule_of(const Config& config);
/// The learning rate of a step, counted from 1.
double learning_rate(const Config& config, int64_t step);

/// Builds the model, and applies tensor and context parallelism to it. All ranks call it together.
Engine::Parts engine_parts(const Config& config, parallel::World& world,
                           const at::TensorOptions& compute);

}  // namespace meshtrain::trainer
