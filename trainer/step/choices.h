#pragma once

#include "data/tasks/task.h"
#include "trainer/step/engine.h"

namespace meshtrain::trainer {

/// Scores each choice of a task with the engine's model, whose resolved config this is. All ranks
/// call it, and all get the same. A longer input than `longest_input` loses the start of its
/// context.
data::LogLikelihoods score_choices(const data::Task& task, const Config& config,
                                   int64_t longest_input, Engine& engine, int rank);

/// The longest input that the model has been trained on.
int64_t trained_context(const Config& config);

}  // namespace meshtrain::trainer
