#include "trainer/setup/experts.h"

#include "trainer/setup/model_sizes.h"
#include "trainer/setup/registry.h"

namespace meshtrain::trainer {

bool has_experts(const Config::Model& model) {
  return !nn::expert_layers(*build_model(model)).empty();
}

nn::Balancing balancing_of(const Config& config) {
  const nn::Balancing usual = family_of(config.model).balancing;
  return {.loss = config.moe.balance_loss.value_or(usual.loss),
          .bias_rate = config.moe.bias_update_rate.value_or(usual.bias_rate)};
}

void resolve_experts(Config& config, const Log& log) {
  if (has_experts(config.model)) {
    const nn::Balancing balancing = balancing_of(config);
    config.moe = {.balance_loss = balancing.loss, .bias_update_rate = balancing.bias_rate};
    return;
  }
  const auto warn_unless = [&](double neutral, const char* key, double value) {
    if (value != neutral)
      log.warn(key, " is ", value, ", but the model has no experts, so it is ignored");
  };
  Config::Parallelism& degrees = config.parallelism;
  warn_unless(1, "parallelism.expert_parallel_degree",
              static_cast<double>(degrees.expert_parallel_degree));
  warn_unless(1, "parallelism.expert_tensor_parallel_degree",
              static_cast<double>(degrees.expert_tensor_parallel_degree));
  degrees.expert_parallel_degree = degrees.expert_tensor_parallel_degree = 1;
  warn_unless(0, "moe.balance_loss", config.moe.balance_loss.value_or(0));
  warn_unless(0, "moe.bias_update_rate", config.moe.bias_update_rate.value_or(0));
}

}  // namespace meshtrain::trainer
