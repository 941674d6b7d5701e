#include "trainer/planning/budget.h"

#include "trainer/setup/registry.h"
#include "trainer/setup/trained_model.h"

namespace meshtrain::trainer {
namespace {

/// How many steps have each global batch.
std::map<int64_t, int64_t> steps_by_batch(const Config::Training& training) {
  std::map<int64_t, int64_t> steps;
  int64_t from = 1;
  int64_t batch = training.global_batch_size;
  for (const Config::Stage& stage : training.stages) {
    const int64_t next = std::min(stage.from_step, training.steps + 1);
    steps[batch] += next - from;
    from = next;
    batch = stage.global_batch_size.value_or(batch);
  }
  steps[batch] += training.steps + 1 - from;
  return steps;
}

}  // namespace

Budget::Budget(const Estimate& estimate, const Machine& machine) {
  Config staged = estimate.config;
  staged.training.stages.clear();
  for (const auto& [batch, steps] : steps_by_batch(estimate.config.training)) {
    staged.training.global_batch_size = batch;
    const double seconds = batch == estimate.config.training.global_batch_size
                               ? estimate.step_seconds
                               : Estimate::of(staged, machine).step_seconds;
    tokens += static_cast<double>(steps) * static_cast<double>(batch * staged.training.seq_len);
    days += static_cast<double>(steps) * seconds / 86400;
  }
  rank_hours = 24 * days * Layout::of(staged).world_size();
  const auto model = build_trained_model(estimate.config);
  const auto optimizer = make_optimizer(estimate.config.optimizer);
  for (const nn::Variable* variable : model->variables()) checkpoint_bytes += 4 * variable->numel();
  for (const nn::Parameter* parameter : model->parameters()) {
    checkpoint_bytes += 4 * std::llround(state_elements(optimizer.get(), *parameter,
                                                        static_cast<double>(parameter->numel())));
  }
}

}  // namespace meshtrain::trainer
