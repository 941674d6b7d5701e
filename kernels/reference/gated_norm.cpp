#include "kernels/gated_norm.h"

#include <cmath>

namespace meshtrain::kernels::reference {
namespace {

at::Tensor wide_heads(const at::Tensor& rows, const GatedNormInputs& inputs) {
  return rows.to(at::kFloat).unflatten(1, {inputs.heads(), inputs.head_dim()});
}

at::Tensor inverse_rms_of_heads(const GatedNormInputs& inputs) {
  const at::Tensor mean_square = wide_heads(inputs.x, inputs).square().mean(2, /*keepdim=*/true);
  return mean_square.add(inputs.eps).rsqrt().masked_fill(mean_square.isinf(), NAN);
}

}  // namespace

at::Tensor gated_norm_forward(const GatedNormInputs& inputs) {
  const at::Tensor gate = wide_heads(inputs.gate, inputs);
  const at::Tensor unit = wide_heads(inputs.x, inputs).mul(inverse_rms_of_heads(inputs));
  return unit.mul(inputs.weight).mul(gate).mul(gate.sigmoid()).flatten(1).to(inputs.x.dtype());
}

GatedNormGradients gated_norm_backward(const at::Tensor& grad_gate, const at::Tensor& grad,
                                       const GatedNormInputs& inputs) {
  const at::Tensor gate = wide_heads(inputs.gate, inputs);
  const at::Tensor inverse_rms = inverse_rms_of_heads(inputs);
  const at::Tensor unit = wide_heads(inputs.x, inputs).mul(inverse_rms);
  const at::Tensor incoming = wide_heads(grad, inputs);
  const at::Tensor slope = gate.sigmoid().mul(gate.mul(gate.neg().sigmoid()).add(1));
  grad_gate.copy_(incoming.mul(unit).mul(inputs.weight).mul(slope).flatten(1));
  const at::Tensor grad_normed = incoming.mul(gate).mul(gate.sigmoid());
  const at::Tensor grad_unit = grad_normed.mul(inputs.weight);
  const at::Tensor along = unit.mul(grad_unit.mul(unit).mean(2, /*keepdim=*/true));
  return {.x = grad_unit.sub(along).mul(inverse_rms).flatten(1).to(inputs.x.dtype()),
          .weight = grad_normed.mul(unit).sum(at::IntArrayRef{0, 1})};
}

}  // namespace meshtrain::kernels::reference
