#include "trainer/optimizer.h"

#include "checkpoint/model_state.h"
#include "device/span.h"

namespace meshtrain::trainer {

Optimizer::Optimizer(parallel::ShardedModel& model, const Options& options)
    : model_(&model), options_(options), shards_(model, options.spec.make(), options.mirrors) {
  if (options.world != nullptr) shards_.connect(*options.world);
}

Optimizer::Optimizer(ParallelModel& model)
    : Optimizer(model.sharded(), {.spec = model.spec().optimizer,
                                  .world = &model.world(),
                                  .mirrors = model.pipeline().mirrors(),
                                  .summation = &model.summation()}) {}

void Optimizer::step(int64_t number, double lr, double gradient_scale) {
  const kernels::FixedOrder order = options_.summation->kernel_order();
  shards_.step(
      {.number = number, .lr = lr, .gradient_scale = gradient_scale, .world = options_.world});
}

void Optimizer::step(int64_t number, double lr, const report::Stats& stats) {
  const device::Span span("optimizer", "optimizer");
  const double clip = std::min(1.0, options_.spec.keys.max_norm / (stats.grad_norm + 1e-6));
  step(number, lr, clip / stats.divisor());
  model_->update_buffers(stats.tokens);
}

parallel::StateDict Optimizer::state_dict(StateUse use) const {
  parallel::StateDict state;
  for (const parallel::ShardedParameter& sharded : model_->parameters()) {
    const nn::Parameter& parameter = *sharded.parameter;
    if (use == StateUse::kSave && options_.mirrors.contains(&parameter)) continue;
    for (const auto& [kind, tensor] : shards_.state_of(parameter))
      state.emplace(concat(checkpoint::kOptimizerPrefix, kind, "/", parameter.name()), tensor);
  }
  return state;
}

}  // namespace meshtrain::trainer
