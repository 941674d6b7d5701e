#include "kernels/causal_conv.h"

#include <ATen/ops/cat.h>

namespace meshtrain::kernels::reference {
namespace {

/// Zeroes the tokens for which that tap lies before their document.
at::Tensor within_document(const at::Tensor& values, const ConvInputs& inputs, int64_t tap) {
  if (!inputs.offsets.defined()) return values;
  return values.masked_fill(inputs.offsets.lt(inputs.tap_count() - 1 - tap).unsqueeze(2), 0);
}

/// Returns the input that the tap multiplies for each token.
at::Tensor inputs_of_tap(const ConvInputs& inputs, int64_t tap) {
  const at::Tensor all = at::cat({inputs.tail, inputs.x}, 1).to(at::kFloat);
  return within_document(all.narrow(1, tap, inputs.x.size(1)), inputs, tap);
}

at::Tensor convolved(const ConvInputs& inputs) {
  at::Tensor sum = inputs.x.new_zeros(inputs.x.sizes(), at::kFloat);
  for (int64_t tap = 0; tap < inputs.tap_count(); ++tap)
    sum.addcmul_(inputs_of_tap(inputs, tap), inputs.taps[tap]);
  return sum;
}

}  // namespace

at::Tensor causal_conv_forward(const ConvInputs& inputs) {
  const at::Tensor sum = convolved(inputs);
  return sum.mul(sum.sigmoid()).to(inputs.x.scalar_type());
}

ConvGradients causal_conv_backward(const at::Tensor& grad_x, const at::Tensor& grad,
                                   const ConvInputs& inputs) {
  const at::Tensor sum = convolved(inputs);
  const at::Tensor grad_sum = sum.sigmoid().mul(sum.mul(sum.neg().sigmoid()).add(1)).mul(grad);
  const int64_t before = inputs.tail.size(1);
  const at::Tensor all = sum.new_zeros({sum.size(0), before + sum.size(1), sum.size(2)});
  const at::Tensor grad_taps = sum.new_empty(inputs.taps.sizes());
  for (int64_t tap = 0; tap < inputs.tap_count(); ++tap) {
    all.narrow(1, tap, sum.size(1))
        .addcmul_(within_document(grad_sum, inputs, tap), inputs.taps[tap]);
    grad_taps[tap].copy_(grad_sum.mul(inputs_of_tap(inputs, tap)).sum(at::IntArrayRef{0, 1}));
  }
  grad_x.copy_(all.slice(1, before));
  return {.tail = inputs.tail.new_empty(inputs.tail.sizes()).copy_(all.slice(1, 0, before)),
          .taps = grad_taps};
}

}  // namespace meshtrain::kernels::reference
