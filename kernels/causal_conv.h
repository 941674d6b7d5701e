#pragma once

#include "kernels/declare.h"

namespace meshtrain::kernels {

/// The arguments of a short causal convolution, in which each channel has its own taps.
struct ConvInputs {
  /// Throws unless the tensors fit together.
  void check() const;
  [[nodiscard]] int64_t tap_count() const { return taps.size(0); }

  at::Tensor x;     ///< [batch, seq, channels], with a contiguous last dimension
  at::Tensor tail;  ///< [batch, taps - 1, channels]: the inputs that came before `x`
  at::Tensor taps;  ///< float32 [taps, channels]. The last one multiplies a token's own input.
  /// int64 [batch, seq]: how many tokens of its document come before each token, which sees no
  /// others. It is undefined if no document starts.
  at::Tensor offsets;
};

/// The gradients of a convolution's inputs other than `x`.
struct ConvGradients {
  at::Tensor tail;
  at::Tensor taps;
};

/// Returns the SiLU of the convolution, contiguous and shaped like `x`.
MESHTRAIN_KERNEL(at::Tensor, causal_conv_forward, const ConvInputs& inputs);

/// Overwrites `grad_x`, and uses the contiguous `grad` as scratch.
MESHTRAIN_KERNEL(ConvGradients, causal_conv_backward, const at::Tensor& grad_x,
                 const at::Tensor& grad, const ConvInputs& inputs);

}  // namespace meshtrain::kernels
