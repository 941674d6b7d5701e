#include "kernels/rms_norm.h"

#include <cmath>

namespace meshtrain::kernels::reference {

RmsNormOutput rms_norm_forward(const at::Tensor& x, const at::Tensor& branch,
                               const at::Tensor& weight, double eps, double offset) {
  const at::Tensor sum = branch.defined() ? x.add(branch) : x;
  const at::Tensor wide = sum.to(at::kFloat);
  const at::Tensor mean_square = wide.square().mean(-1);
  const at::Tensor inverse_rms = mean_square.add(eps).rsqrt().masked_fill(mean_square.isinf(), NAN);
  const at::Tensor normed =
      wide.mul(inverse_rms.unsqueeze(-1)).mul(weight.to(at::kFloat).add(offset));
  return {.sum = sum, .normed = normed.to(x.scalar_type()), .inverse_rms = inverse_rms};
}

RmsNormGradients rms_norm_backward(const at::Tensor& grad_normed, const at::Tensor& grad_sum,
                                   const at::Tensor& sum, const at::Tensor& inverse_rms,
                                   const at::Tensor& weight, double offset) {
  const at::Tensor unit = sum.to(at::kFloat).mul(inverse_rms.unsqueeze(-1));
  const at::Tensor grad_unit = grad_normed.to(at::kFloat).mul(weight.to(at::kFloat).add(offset));
  const at::Tensor along = grad_unit.mul(unit).mean(-1, true);
  at::Tensor grad = grad_unit.sub(unit.mul(along)).mul(inverse_rms.unsqueeze(-1));
  if (grad_sum.defined()) grad = grad.add(grad_sum);
  return {.sum = grad.to(sum.scalar_type()), .weight = unit.mul(grad_normed).sum(0)};
}

}  // namespace meshtrain::kernels::reference
