#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "trainer/setup/job.h"
#include "trainer/step/engine.h"

namespace meshtrain::trainer {

/// Evaluates each validation set. All ranks call it, and all get the same.
std::vector<SetLoss> validate(const Job& job, Engine& engine, int rank);

/// The same, with each set's reader passed through `guard`.
std::vector<SetLoss> validate(const Job& job, Engine& engine, int rank,
                              const std::function<ReadSample(ReadSample)>& guard);

/// Scores each of `validation.tasks`, likewise.
std::vector<TaskScore> score_tasks(const Job& job, Engine& engine, int rank);

}  // namespace meshtrain::trainer
