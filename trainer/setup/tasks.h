#pragma once

#include "data/tasks/task.h"
#include "trainer/setup/datasets.h"

namespace meshtrain::trainer {

/// Reads and tokenizes a task for the model of a resolved config. `key` names its path in errors.
data::Task open_task(const Config::Source& source, const std::string& key, const Config& config,
                     const ChosenTokenizer& tokenizer, const Log& log);

/// Those of `validation.tasks`. None unless validation is on.
std::vector<data::Task> open_validation_tasks(const Config& config,
                                              const ChosenTokenizer& tokenizer, const Log& log);

}  // namespace meshtrain::trainer
