#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "trainer/step/engine.h"
#include "trainer/setup/job.h"

namespace meshtrain::trainer {

struct SetLoss {
  std::string name;  ///< empty for `validation.dataset_path`
  double loss;
  int64_t tokens;
};

/// The mean over the tokens of all sets.
double mean_loss(const std::vector<SetLoss>& sets);

/// How many of a set's samples a validation takes, from its start. No degree enters into it.
int64_t validated_samples(const Config& config, const data::Corpus& set);

/// All ranks call it, and all get the same. It changes nothing.
std::vector<SetLoss> validate(const Job& job, Engine& engine, int rank);

}  // namespace meshtrain::trainer
