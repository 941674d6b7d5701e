#pragma once

#include <ATen/core/Tensor.h>

namespace meshtrain::nn {

/// `silu(gate) * up`, for [tokens, width] each.
at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up);

}  // namespace meshtrain::nn
