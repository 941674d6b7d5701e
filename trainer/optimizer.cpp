#include "trainer/optimizer.h"

namespace meshtrain::trainer {

Optimizer::Optimizer(parallel::ShardedModel& model, Config::Optimizer settings)
    : model_(&model), settings_(std::move(settings)) {
  for (const parallel::ShardedParameter& parameter : model.parameters()) {
    const at::Tensor& weight = parameter.weight.local();
    tensors_.push_back({.weight = weight,
                        .gradient = parameter.gradient.local(),
                        .exp_avg = weight.new_zeros(weight.sizes()),
                        .exp_avg_sq = weight.new_zeros(weight.sizes()),
                        .compute_copy = parameter.compute_copy});
  }
}

void Optimizer::step(int64_t number, double lr, double gradient_scale) {
  kernels::adamw(tensors_, {.number = number,
                            .lr = lr,
                            .beta1 = settings_.beta1,
                            .beta2 = settings_.beta2,
                            .eps = settings_.eps,
                            .weight_decay = settings_.weight_decay,
                            .gradient_scale = gradient_scale});
  model_->weights_stepped();
}

Optimizer::Moments Optimizer::moments(size_t index) const {
  const parallel::DTensor& weight = model_->parameters().at(index).weight;
  return {.exp_avg = weight.with_local(tensors_[index].exp_avg),
          .exp_avg_sq = weight.with_local(tensors_[index].exp_avg_sq)};
}

}  // namespace meshtrain::trainer
