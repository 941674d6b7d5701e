#pragma once

#include "data/tasks/task.h"
#include "trainer/setup/course.h"
#include "trainer/setup/datasets.h"
#include "trainer/state/starting_point.h"

namespace meshtrain::trainer {

/// A run that has passed every check that needs no ranks.
struct Job {
  Config config;  ///< resolved
  StartingPoint start;
  data::TokenizerFiles tokenizer;
  std::vector<Dataset> sources;
  data::Mixture samples;  ///< of those sources, had their weights never changed
  std::string data_fingerprint;
  std::vector<Dataset> validation;
  data::TokenizerFiles model_files;  ///< as in Attachments
  data::RunOrder order;              ///< what each step draws from the sources
  std::vector<data::Task> tasks;
};

/// How many ranks a run has.
struct RankCount {
  int total = 1;
  int on_this_machine = 1;
};

/// Resolves and checks a config. The launcher calls this before it starts any rank, and each rank
/// gets the same from it again.
Job prepare_job(Config config, RankCount ranks, const Log& log);

/// Fills in the model's sizes as `prepare_job` would, from whichever of the run's files are at
/// hand.
void resolve_model_without_data(Config& config);

}  // namespace meshtrain::trainer
