#include "nn/parameter.h"

#include <c10/util/accumulate.h>

#include "diagnostics/error.h"
#include "io/hash.h"
#include "kernels/random.h"

namespace meshtrain::nn {

Parameter::Parameter(std::string name, std::vector<int64_t> shape, Init init)
    : name_(std::move(name)), shape_(std::move(shape)), init_(init) {
  if (shape_.empty() || shape_.size() > 2) throw Error(name_, " must be a vector or a matrix");
}

int64_t Parameter::numel() const { return c10::multiply_integers(shape_); }

void Parameter::fill_initial(const at::Tensor& part, const std::vector<int64_t>& offset,
                             int64_t seed) const {
  if (init_.std == 0 || part.numel() == 0) {
    part.fill_(init_.mean);
    return;
  }
  const int64_t first_row = shape_.size() == 2 ? offset.front() : 0;
  kernels::fill_normal(part.view({-1, part.size(-1)}),
                       {.key = io::hash(name_, seed),
                        .first_index = (first_row * shape_.back()) + offset.back(),
                        .row_stride = shape_.back(),
                        .std = init_.std,
                        .cutoff = init_.cutoff});
  if (init_.mean != 0) part.add_(init_.mean);
}

const at::Tensor& Parameter::value() const {
  if (!value_.defined()) throw Error(name_, " was read while it was not gathered");
  return value_;
}

Parameter::GradientTarget Parameter::claim_gradient() {
  if (!gradient_.defined()) throw Error(name_, " received a gradient outside of its unit");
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
