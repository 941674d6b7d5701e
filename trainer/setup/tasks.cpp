#include "trainer/setup/tasks.h"

#include <algorithm>

#include "trainer/config/keys.h"
#include "trainer/setup/model_sizes.h"

namespace meshtrain::trainer {

data::Task open_task(const Config::Source& source, const std::string& key, const Config& config,
                     const ChosenTokenizer& tokenizer, const Log& log) {
  if (chosen_entry(config.model) != nullptr && config.parallelism.context_parallel_degree > 1) {
    throw InputError("a task cannot be scored with the added family ", config.model.name,
                     " under context parallelism. Set parallelism.context_parallel_degree = 1");
  }
  const data::Questions questions = data::read_questions(source.path, key);
  if (tokenizer.files.empty()) {
    throw InputError("the questions of ", source.path,
                     " are text, and the model has no tokenizer. ", "Name one with ",
                     key.starts_with("--") ? "--tokenizer" : "model.tokenizer_path");
  }
  const std::string name = source.name.empty() ? source.path : source.name;
  log.info("task: ", name, ", ", counted(std::ssize(questions.all), "question"), " from ",
           questions.files.front().string(),
           questions.files.size() > 1 ? concat(" and ", questions.files.size() - 1, " more") : "");
  return data::Task::encode(name, questions,
                            *data::Tokenizer::load(tokenizer.files, tokenizer.origin),
                            config.model.eos_id, sizes_of(config.model).vocab_size);
}

std::vector<data::Task> open_validation_tasks(const Config& config,
                                              const ChosenTokenizer& tokenizer, const Log& log) {
  if (config.validation.tasks.empty()) return {};
  if (!config.validation.enable) {
    log.warn("validation.tasks are not run, because validation.enable is false");
    return {};
  }
  std::vector<data::Task> tasks;
  for (const Config::Source& source : config.validation.tasks) {
    if (source.weight || !source.text_field.empty())
      throw InputError("a table of validation.tasks takes only a name and a path");
    tasks.push_back(open_task(source, "a path in validation.tasks", config, tokenizer, log));
    if (std::ranges::count(tasks, tasks.back().name, &data::Task::name) == 1) continue;
    throw InputError("validation.tasks has \"", tasks.back().name,
                     "\" twice. Give each a name of its own");
  }
  return tasks;
}

}  // namespace meshtrain::trainer
