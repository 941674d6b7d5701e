#include "trainer/planning/budget.h"

#include "trainer/setup/registry.h"
#include "trainer/setup/trained_model.h"

namespace meshtrain::trainer {
namespace {

double tokens_of(const Config::Training& training) {
  double samples = 0;
  int64_t from = 1;
  int64_t batch = training.global_batch_size;
  for (const Config::Stage& stage : training.stages) {
    const int64_t next = std::min(stage.from_step, training.steps + 1);
    samples += static_cast<double>(batch) * static_cast<double>(next - from);
    from = next;
    batch = stage.global_batch_size.value_or(batch);
  }
  samples += static_cast<double>(batch) * static_cast<double>(training.steps + 1 - from);
  return samples * static_cast<double>(training.seq_len);
}

}  // namespace

Budget::Budget(const Estimate& estimate)
    : tokens(tokens_of(estimate.config.training)),
      rank_hours(tokens / estimate.tokens_per_second / 3600),
      days(rank_hours / Layout::of(estimate.config).world_size() / 24) {
  const auto model = build_trained_model(estimate.config);
  const auto optimizer = make_optimizer(estimate.config.optimizer);
  for (const nn::Variable* variable : model->variables()) checkpoint_bytes += 4 * variable->numel();
  for (const nn::Parameter* parameter : model->parameters()) {
    checkpoint_bytes += 4 * std::llround(state_elements(optimizer.get(), *parameter,
                                                        static_cast<double>(parameter->numel())));
  }
}

}  // namespace meshtrain::trainer
