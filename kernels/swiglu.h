#pragma once

#include "kernels/declare.h"

namespace meshtrain::kernels {

/// Returns SwiGLU (Shazeer 2020), `silu(gate) * up`, for [rows, width] matrices that may be column
/// slices of a wider one.
MESHTRAIN_KERNEL(at::Tensor, swiglu_forward, const at::Tensor& gate, const at::Tensor& up);

/// The gradients of `gate` and `up`, side by side as [rows, 2 * width].
MESHTRAIN_KERNEL(at::Tensor, swiglu_backward, const at::Tensor& grad, const at::Tensor& gate,
                 const at::Tensor& up);

}  // namespace meshtrain::kernels
