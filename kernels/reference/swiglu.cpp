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

}  // namespace meshtrain::kernels::reference
