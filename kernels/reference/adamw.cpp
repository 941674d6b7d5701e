#include "kernels/adamw.h"

#include <cmath>

namespace meshtrain::kernels::reference {

void adamw(const std::vector<AdamWTensors>& tensors, const AdamWStep& step) {
  const double correction1 = 1 - std::pow(step.beta1, step.number);
  const double correction2 = 1 - std::pow(step.beta2, step.number);
  for (const auto& [weight, gradient, exp_avg, exp_avg_sq, compute_copy] : tensors) {
    const at::Tensor scaled = gradient.mul(step.gradient_scale);
    exp_avg.mul_(step.beta1).add_(scaled, 1 - step.beta1);
    exp_avg_sq.mul_(step.beta2).addcmul_(scaled, scaled, 1 - step.beta2);
    weight.mul_(1 - (step.lr * step.weight_decay));
    weight.addcdiv_(exp_avg, exp_avg_sq.div(correction2).sqrt().add(step.eps),
                    -step.lr / correction1);
    if (compute_copy.defined()) compute_copy.copy_(weight);
  }
}

at::Tensor sum_of_squares(const std::vector<at::Tensor>& tensors) {
  const at::Tensor sum = tensors.at(0).new_zeros({}, at::kDouble);
  for (const at::Tensor& tensor : tensors) sum.add_(tensor.to(at::kDouble).square().sum());
  return sum;
}

}  // namespace meshtrain::kernels::reference
