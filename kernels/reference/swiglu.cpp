#include "kernels/swiglu.h"

#include <ATen/ops/cat.h>

namespace meshtrain::kernels::reference {

at::Tensor swiglu_forward(const at::Tensor& gate, const at::Tensor& up) {
  const at::Tensor wide = gate.to(at::kFloat);
  return wide.mul(wide.sigmoid()).mul(up).to(gate.scalar_type());
}

at::Tensor swiglu_backward(const at::Tensor& grad, const at::Tensor& gate, const at::Tensor& up) {
  const at::Tensor wide = gate.to(at::kFloat);
  const at::Tensor sigmoid = wide.sigmoid();
  const at::Tensor silu = wide.mul(sigmoid);
  const at::Tensor slope = sigmoid.add(silu).sub(silu.mul(sigmoid));
  return at::cat({slope.mul(up).mul(grad), silu.mul(grad)}, 1).to(gate.scalar_type());
}

at::Tensor weighted_swiglu_forward(const at::Tensor& gate, const at::Tensor& up,
                                   const at::Tensor& weights) {
  return swiglu_forward(gate.to(at::kFloat), up).mul(weights.unsqueeze(1)).to(gate.scalar_type());
}

WeightedSwigluGradients weighted_swiglu_backward(const at::Tensor& grad, const at::Tensor& gate,
                                                 const at::Tensor& up, const at::Tensor& weights) {
  const int64_t width = gate.size(1);
  const at::Tensor both = swiglu_backward(grad.mul(weights.unsqueeze(1)), gate, up);
  return {.gate = both.narrow(1, 0, width).contiguous(),
          .up = both.narrow(1, width, width).contiguous(),
          .weights = swiglu_forward(gate.to(at::kFloat), up).mul(grad).sum(1)};
}

}  // namespace meshtrain::kernels::reference
