#include "kernels/gated_activation.h"

#include <cmath>
#include <numbers>

namespace meshtrain::kernels::reference {
namespace {

/// One of the two factors of a gated activation, and its derivative, in float32.
struct GatedFactor {
  at::Tensor value;
  at::Tensor slope;
};

GatedFactor swish_of(const at::Tensor& x, double alpha) {
  const at::Tensor sigmoid = x.mul(alpha).sigmoid();
  const at::Tensor value = x.mul(sigmoid);
  return {.value = value, .slope = sigmoid.add(value.sub(value.mul(sigmoid)), alpha)};
}

GatedFactor gelu_of(const at::Tensor& x) {
  constexpr double kCubic = 0.044715;
  const double scale = std::sqrt(2 / std::numbers::pi);
  const at::Tensor tanh = x.add(x.pow(3), kCubic).mul(scale).tanh();
  const at::Tensor inner_slope = x.square().mul(3 * kCubic).add(1).mul(scale);
  const at::Tensor open = tanh.add(1).div(2);
  return {.value = x.mul(open),
          .slope = open.add(tanh.square().neg().add(1).mul(inner_slope).mul(x), 0.5)};
}

GatedFactor factor_of_gate(const at::Tensor& gate, Activation activation) {
  const at::Tensor x = gate.to(at::kFloat);
  if (activation.kind == Activation::Kind::kSwiglu) return swish_of(x, 1);
  if (activation.kind == Activation::Kind::kGeglu) return gelu_of(x);
  const auto [value, slope] = swish_of(x.clamp_max(activation.limit), activation.alpha);
  return {.value = value, .slope = slope.masked_fill(x.ge(activation.limit), 0)};
}

GatedFactor factor_of_up(const at::Tensor& up, Activation activation) {
  const at::Tensor x = up.to(at::kFloat);
  if (activation.kind != Activation::Kind::kClampedSwiglu)
    return {.value = x, .slope = x.new_ones({})};
  return {.value = x.clamp(-activation.limit, activation.limit).add(1),
          .slope = x.abs().lt(activation.limit).to(at::kFloat)};
}

at::Tensor times_row_weights(const at::Tensor& rows, const at::Tensor& weights) {
  return weights.defined() ? rows.mul(weights.unsqueeze(1)) : rows;
}

}  // namespace

at::Tensor gated_forward(const GatedRows& inputs, Activation activation) {
  const at::Tensor out =
      factor_of_gate(inputs.gate, activation).value.mul(factor_of_up(inputs.up, activation).value);
  return times_row_weights(out, inputs.weights).to(inputs.gate.scalar_type());
}

void gated_backward(const GatedRows& gradients, const at::Tensor& grad, const GatedRows& inputs,
                    Activation activation) {
  const GatedFactor gate = factor_of_gate(inputs.gate, activation);
  const GatedFactor up = factor_of_up(inputs.up, activation);
  const at::Tensor incoming = times_row_weights(grad, inputs.weights);
  gradients.gate.copy_(gate.slope.mul(up.value).mul(incoming));
  gradients.up.copy_(gate.value.mul(up.slope).mul(incoming));
  if (inputs.weights.defined()) gradients.weights.copy_(gate.value.mul(up.value).mul(grad).sum(1));
}

}  // namespace meshtrain::kernels::reference
