#pragma once

#include <ATen/core/Tensor.h>

namespace meshtrain::nn {

/// Returns SwiGLU (Shazeer 2020), `silu(gate) * up`, for inputs of [tokens, width].
at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up);

}  // namespace meshtrain::nn
