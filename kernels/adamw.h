#pragma once

#include <cstdint>
#include <vector>

#include "kernels/declare.h"

namespace meshtrain::kernels {

/// A weight and its AdamW state: contiguous, of one size, and float32 except `compute_copy`.
struct AdamWTensors {
  at::Tensor weight;
  at::Tensor gradient;
  at::Tensor exp_avg;
  at::Tensor exp_avg_sq;
  at::Tensor compute_copy;  ///< If defined, it receives the new weight in bfloat16.
};

/// The hyperparameters of one optimizer step.
struct AdamWStep {
  int64_t number;  ///< from 1
  double lr;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  double
      gradient_scale;  ///< Averaging and clipping, applied on the way. The gradient is not written.
};

/// Applies one fused AdamW update in place (Loshchilov and Hutter 2019).
MESHTRAIN_KERNEL(void, adamw, const std::vector<AdamWTensors>& tensors, const AdamWStep& step);

/// Returns the sum of squares of one or more contiguous float32 tensors, as a float64 scalar on
/// their device.
MESHTRAIN_KERNEL(at::Tensor, sum_of_squares, const std::vector<at::Tensor>& tensors);

}  // namespace meshtrain::kernels
