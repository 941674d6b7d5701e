#include "kernels/cross_entropy.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>

namespace meshtrain::kernels::reference {
namespace {

at::Tensor is_target(const at::Tensor& logits, const at::Tensor& targets, int64_t first_id) {
  return at::arange(logits.size(1), targets.options()).add(first_id).eq(targets.unsqueeze(1));
}

}  // namespace

void soft_cap(const at::Tensor& logits, double cap) {
  logits.copy_(logits.to(at::kFloat).div(cap).tanh().mul(cap));
}

at::Tensor cross_entropy_statistics(const at::Tensor& logits, const at::Tensor& targets,
                                    int64_t first_id) {
  const at::Tensor wide = logits.to(at::kFloat);
  const at::Tensor others = is_target(logits, targets, first_id).logical_not();
  return at::stack({wide.logsumexp(1), wide.masked_fill(others, 0).sum(1)}, 1);
}

void cross_entropy_gradient(const at::Tensor& logits, const at::Tensor& targets, int64_t first_id,
                            const at::Tensor& log_sum_exp, double z_loss, double cap) {
  const at::Tensor softmax = logits.to(at::kFloat).sub(log_sum_exp.unsqueeze(1)).exp();
  const at::Tensor factor = log_sum_exp.masked_fill(log_sum_exp.isinf(), 0).mul(2 * z_loss).add(1);
  const at::Tensor gradient =
      softmax.mul(factor.unsqueeze(1)).sub(is_target(logits, targets, first_id).to(at::kFloat));
  if (cap > 0) gradient.mul_(logits.to(at::kFloat).div(cap).square().neg().add(1));
  logits.copy_(gradient);
}

}  // namespace meshtrain::kernels::reference
