#pragma once

#include <cstdint>

// This header is free of LibTorch, so that the GPU's kernels can include it.
namespace meshtrain::kernels {

/// The function of a gated feed-forward. Each kind is `gate * sigmoid(z) * up`, where `z` is a
/// polynomial in the gate.
struct Activation {
  enum class Kind : uint8_t {
    kSwiglu,  ///< `silu(gate) * up` (Shazeer 2020)
    kGeglu,   ///< `gelu(gate) * up`, with GELU's tanh approximation (Hendrycks and Gimpel 2016)
    /// gpt-oss's (OpenAI 2025). The gate is at most `limit`, and `up` lies within `limit` of 0.
    /// Then it is `gate * sigmoid(alpha * gate) * (up + 1)`. As in PyTorch, a value on the limit
    /// has no gradient.
    kClampedSwiglu,
  };

  // Since `(1 + tanh(y)) / 2` is `sigmoid(2 y)`, GeGLU's `z` is a linear and a cubic term.
  static constexpr float kGeluLinear = 1.5957691216F;  // 2 sqrt(2 / pi)
  static constexpr float kGeluCubic = 0.044715F * kGeluLinear;

  Kind kind = Kind::kSwiglu;
  float limit = 0;
  float alpha = 0;
};

}  // namespace meshtrain::kernels
