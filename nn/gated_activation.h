#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/activation.h"

namespace meshtrain::nn {

using kernels::Activation;

/// Returns a gated activation, for inputs of [tokens, width].
at::Tensor gated_activation(const at::Tensor& gate, const at::Tensor& up, Activation activation);

/// Returns `silu(gate) * up`, which most models of one's own need.
inline at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up) {
  return gated_activation(gate, up, {.kind = Activation::Kind::kSwiglu});
}

}  // namespace meshtrain::nn
