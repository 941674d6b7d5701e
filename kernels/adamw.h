#pragma once

#include <cstdint>
#include <vector>

#include "kernels/declare.h"

namespace meshtrain::kernels {

/// Contiguous tensors of one size, all float32 but `compute_copy`.
struct AdamWTensors {
  at::Tensor weight;
  at::Tensor gradient;
  at::Tensor exp_avg;
  at::Tensor exp_avg_sq;
  at::Tensor compute_copy;  ///< If defined, it receives the new weight in bfloat16.
};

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

MESHTRAIN_KERNEL(void, adamw, const std::vector<AdamWTensors>& tensors, const AdamWStep& step);

/// Over all elements of one or more contiguous float32 tensors, as a float64 scalar beside them.
MESHTRAIN_KERNEL(at::Tensor, sum_of_squares, const std::vector<at::Tensor>& tensors);

}  // namespace meshtrain::kernels
