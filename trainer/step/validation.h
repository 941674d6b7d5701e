#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "trainer/setup/job.h"
#include "trainer/step/engine.h"

namespace meshtrain::trainer {

/// How many of a set's samples a validation takes, from its start. The mesh does not change it.
int64_t validated_samples(const Config& config, const data::Corpus& set);

/// Evaluates each validation set. All ranks call it, and all get the same.
std::vector<SetLoss> validate(const Job& job, Engine& engine, int rank);

}  // namespace meshtrain::trainer
