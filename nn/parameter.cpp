#include "nn/parameter.h"

#include "diagnostics/error.h"

namespace meshtrain::nn {

Parameter::GradientTarget Parameter::claim_gradient() {
  if (frozen_) throw Error(name(), " is frozen, so its leaf must not compute its gradient");
  if (!gradient_.defined()) throw Error(name(), " received a gradient outside of its unit");
  const bool written = std::exchange(gradient_written_, true);
  return {.tensor = gradient_,
          .write = written ? kernels::Write::kAccumulate : kernels::Write::kOverwrite};
}

const at::Tensor& Parameter::gradient() {
  if (claim_gradient().write == kernels::Write::kOverwrite) gradient_.zero_();
  return gradient_;
}

void Parameter::lend_gradient(at::Tensor gradient) {
  gradient_ = std::move(gradient);
  gradient_written_ = false;
}

}  // namespace meshtrain::nn
