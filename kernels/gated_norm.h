#pragma once

#include "kernels/declare.h"

namespace meshtrain::kernels {

/// The arguments of the gated RMSNorm, which normalises each head and multiplies by `silu(gate)`.
struct GatedNormInputs {
  /// Throws unless the tensors fit together.
  void check() const;
  [[nodiscard]] int64_t head_dim() const { return weight.size(0); }
  [[nodiscard]] int64_t heads() const { return x.size(1) / head_dim(); }

  at::Tensor x;       ///< [tokens, heads * head_dim], with a contiguous last dimension
  at::Tensor gate;    ///< like `x`
  at::Tensor weight;  ///< [head_dim]
  double eps;
};

/// The gradients of the gated RMSNorm's inputs other than the gate.
struct GatedNormGradients {
  at::Tensor x;
  at::Tensor weight;  ///< float32
};

/// A head whose squares overflow becomes NaN, so that its step is skipped.
MESHTRAIN_KERNEL(at::Tensor, gated_norm_forward, const GatedNormInputs& inputs);

/// Overwrites `grad_gate`.
MESHTRAIN_KERNEL(GatedNormGradients, gated_norm_backward, const at::Tensor& grad_gate,
                 const at::Tensor& grad, const GatedNormInputs& inputs);

}  // namespace meshtrain::kernels
