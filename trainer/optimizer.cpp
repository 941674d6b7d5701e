#include "trainer/optimizer.h"

#include "trainer/setup/registry.h"

namespace meshtrain::trainer {
namespace {

Config::Optimizer as_adamw(Config::Optimizer settings) {
  settings.name = "AdamW";
  return settings;
}

}  // namespace

Optimizer::Optimizer(parallel::ShardedModel& model, Config::Optimizer settings)
    : model_(&model), adamw_(model, make_optimizer(as_adamw(std::move(settings)))) {}

void Optimizer::step(int64_t number, double lr, double gradient_scale) {
  adamw_.step({.number = number, .lr = lr, .gradient_scale = gradient_scale, .world = nullptr});
}

Optimizer::Moments Optimizer::moments(size_t index) const {
  const parallel::StateDict state = adamw_.state_of(*model_->parameters().at(index).parameter);
  return {.exp_avg = state.at("exp_avg"), .exp_avg_sq = state.at("exp_avg_sq")};
}

}  // namespace meshtrain::trainer
