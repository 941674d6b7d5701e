#pragma once

#include "kernels/activation.h"
#include "kernels/declare.h"

namespace meshtrain::kernels {

/// The inputs of a gated activation, or their gradients. The two matrices are [rows, width], and
/// may be column slices of a wider one.
struct GatedRows {
  at::Tensor gate;
  at::Tensor up;
  /// A float32 factor for each row, or undefined. An expert's routing weight goes here and not
  /// after its last GEMM, whose output then need not be kept for backward.
  at::Tensor weights;
};

MESHTRAIN_KERNEL(at::Tensor, gated_forward, const GatedRows& inputs, Activation activation);

/// Overwrites `gradients`, which has `weights` if the inputs do.
MESHTRAIN_KERNEL(void, gated_backward, const GatedRows& gradients, const at::Tensor& grad,
                 const GatedRows& inputs, Activation activation);

/// Calls `gated_backward` on new tensors. The gradients of `gate` and `up` lie as their GEMMs take
/// them: side by side in one matrix, or each contiguous if the rows have weights.
GatedRows gated_gradients(const at::Tensor& grad, const GatedRows& inputs, Activation activation);

}  // namespace meshtrain::kernels
