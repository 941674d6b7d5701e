#include "nn/variable.h"

#include <c10/util/accumulate.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <numeric>

#include "diagnostics/error.h"
#include "io/hash.h"
#include "kernels/random.h"

namespace meshtrain::nn {
namespace {

/// Fills each matrix of `part`. `strides` are those of the whole tensor.
void fill_matrices(const at::Tensor& part, at::IntArrayRef strides, kernels::NormalWindow window) {
  if (part.dim() <= 2) {
    kernels::fill_normal(part.view({-1, part.size(-1)}), window);
    return;
  }
  for (const at::Tensor& slice : part.unbind(0)) {
    fill_matrices(slice, strides.slice(1), window);
    window.first_index += strides.front();
  }
}

}  // namespace

Variable::Variable(std::string name, std::vector<int64_t> shape, Init init)
    : name_(std::move(name)), shape_(std::move(shape)), init_(init) {
  if (shape_.empty()) shape_ = {1};
  if (std::ranges::min(shape_) < 0) throw Error(name_, " has the shape [", join(shape_), "]");
}

int64_t Variable::numel() const { return c10::multiply_integers(shape_); }

void Variable::fill_initial(const at::Tensor& part, const std::vector<int64_t>& offset,
                            int64_t seed) const {
  if (init_.std == 0 || part.numel() == 0) {
    part.fill_(init_.mean);
    return;
  }
  const c10::DimVector strides = c10::contiguous_strides(shape_);
  fill_matrices(
      part, strides,
      {.key = io::hash(name_, seed),
       .first_index = std::inner_product(offset.begin(), offset.end(), strides.begin(), int64_t{0}),
       .row_stride = shape_.back(),
       .std = init_.std,
       .cutoff = init_.cutoff});
  if (init_.mean != 0) part.add_(init_.mean);
}

const at::Tensor& Variable::value() const {
  if (!value_.defined()) throw Error(name_, " was read while it was not gathered");
  return value_;
}

}  // namespace meshtrain::nn
