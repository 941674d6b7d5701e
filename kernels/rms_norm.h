#pragma once

#include "kernels/declare.h"

namespace meshtrain::kernels {

struct RmsNormOutput {
  at::Tensor sum;  ///< `x + branch`, or `x` itself without a branch
  at::Tensor normed;
  at::Tensor inverse_rms;  ///< float32, one per row
};

struct RmsNormGradients {
  at::Tensor sum;     ///< which is the gradient of `x` and of `branch`
  at::Tensor weight;  ///< float32
};

/// Adds `branch`, if it is defined, to the contiguous rows `x`, and normalises the sum.
MESHTRAIN_KERNEL(RmsNormOutput, rms_norm_forward, const at::Tensor& x, const at::Tensor& branch,
                 const at::Tensor& weight, double eps);

/// `grad_sum`, if it is defined, is what the sum receives from its other uses.
MESHTRAIN_KERNEL(RmsNormGradients, rms_norm_backward, const at::Tensor& grad_normed,
                 const at::Tensor& grad_sum, const at::Tensor& sum, const at::Tensor& inverse_rms,
                 const at::Tensor& weight);

}  // namespace meshtrain::kernels
