#pragma once

#include "kernels/declare.h"

namespace meshtrain::kernels {

/// The results of the fused residual add and RMSNorm. Backward needs `sum` and `inverse_rms`.
struct RmsNormOutput {
  at::Tensor sum;  ///< `x + branch`, or `x` itself without a branch
  at::Tensor normed;
  at::Tensor inverse_rms;  ///< float32, one per row
};

/// The gradients of RMSNorm's input and weight.
struct RmsNormGradients {
  at::Tensor sum;     ///< which is the gradient of `x` and of `branch`
  at::Tensor weight;  ///< float32
};

/// Adds the residual `branch`, if defined, to the contiguous rows `x`, and applies RMSNorm (Zhang
/// and Sennrich 2019) to the sum. A row whose squares overflow becomes NaN, so that its step is
/// skipped. The gain is `weight + offset`, which is not rounded to the weight's dtype.
MESHTRAIN_KERNEL(RmsNormOutput, rms_norm_forward, const at::Tensor& x, const at::Tensor& branch,
                 const at::Tensor& weight, double eps, double offset = 0);

/// `grad_sum`, if defined, is the residual stream's gradient, which is added to the result.
MESHTRAIN_KERNEL(RmsNormGradients, rms_norm_backward, const at::Tensor& grad_normed,
                 const at::Tensor& grad_sum, const at::Tensor& sum, const at::Tensor& inverse_rms,
                 const at::Tensor& weight, double offset = 0);

}  // namespace meshtrain::kernels
