#pragma once

#include <cstdint>

#include "kernels/declare.h"

namespace meshtrain::kernels {

/// The backward pass of a rotation is the rotation back.
enum class Rotation : uint8_t { kForward, kBack };

/// Applies RoPE (Su et al. 2021) to adjacent pairs of `x` [batch, seq, heads, head_dim]. `out` may
/// be `x`. `angles` is float32 [seq, head_dim], and holds each pair's cosine and sine.
MESHTRAIN_KERNEL(void, rope, const at::Tensor& out, const at::Tensor& x, const at::Tensor& angles,
                 Rotation rotation);

}  // namespace meshtrain::kernels
