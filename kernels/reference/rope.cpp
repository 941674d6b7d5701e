#include "kernels/rope.h"

#include <ATen/ops/stack.h>

namespace meshtrain::kernels::reference {

void rope(const at::Tensor& out, const at::Tensor& x, const at::Tensor& angles, Rotation rotation) {
  const auto pairs = x.to(at::kFloat).unflatten(-1, {-1, 2}).unbind(-1);
  const auto turn = angles.unsqueeze(1).unflatten(-1, {-1, 2}).unbind(-1);
  const at::Tensor& cos = turn[0];
  const at::Tensor sin = rotation == Rotation::kForward ? turn[1] : turn[1].neg();
  const at::Tensor real = pairs[0].mul(cos).sub(pairs[1].mul(sin));
  const at::Tensor imaginary = pairs[0].mul(sin).add(pairs[1].mul(cos));
  out.copy_(at::stack({real, imaginary}, -1).flatten(-2));
}

}  // namespace meshtrain::kernels::reference
