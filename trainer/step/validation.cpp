#include "trainer/step/validation.h"

#include <algorithm>

namespace meshtrain::trainer {

int64_t validated_samples(const Config& config, const data::Corpus& set) {
  if (config.validation.steps == -1) return set.samples();
  return std::min(set.samples(), config.validation.steps * config.training.global_batch_size);
}

std::vector<SetLoss> validate(const Job& job, Engine& engine, int rank) {
  std::vector<SetLoss> losses;
  for (const Dataset& set : job.validation) {
    const Batches batches =
        Batches::of_validation(job.config, rank, validated_samples(job.config, set.corpus));
    const auto read = [&](int64_t sample, std::span<int64_t> into) {
      set.corpus.read(sample, into);
    };
    const Evaluation result = engine.measure(batches, read);
    losses.push_back({.name = job.config.validation.sets.empty() ? "" : set.name,
                      .loss = result.loss,
                      .tokens = result.targets});
  }
  return losses;
}

}  // namespace meshtrain::trainer
