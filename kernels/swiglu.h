#pragma once

#include "kernels/declare.h"

namespace meshtrain::kernels {

/// Returns SwiGLU (Shazeer 2020), `silu(gate) * up`, for [rows, width] matrices that may be column
/// slices of a wider one.
MESHTRAIN_KERNEL(at::Tensor, swiglu_forward, const at::Tensor& gate, const at::Tensor& up);

/// The gradients of `gate` and `up`, side by side as [rows, 2 * width].
MESHTRAIN_KERNEL(at::Tensor, swiglu_backward, const at::Tensor& grad, const at::Tensor& gate,
                 const at::Tensor& up);

/// SwiGLU with each row multiplied by its weight, from a float32 vector. An expert's routing weight
/// goes here and not after its last GEMM, whose output then need not be kept for backward.
MESHTRAIN_KERNEL(at::Tensor, weighted_swiglu_forward, const at::Tensor& gate, const at::Tensor& up,
                 const at::Tensor& weights);

/// The gradients of a weighted SwiGLU's inputs, each contiguous.
struct WeightedSwigluGradients {
  at::Tensor gate;
  at::Tensor up;
  at::Tensor weights;
};

MESHTRAIN_KERNEL(WeightedSwigluGradients, weighted_swiglu_backward, const at::Tensor& grad,
                 const at::Tensor& gate, const at::Tensor& up, const at::Tensor& weights);

}  // namespace meshtrain::kernels
