#pragma once

#include "kernels/attention.h"
#include "kernels/declare.h"

// The gated delta rule (Yang et al. 2025). Each value head has a state S of [key_dim, value_dim],
// and each token does
//
//   S = decay S;   S += beta k (v - S^T k)^T;   out = S^T q
//
// where k has been scaled to a length of 1, and q to one of 1 / sqrt(key_dim).
namespace meshtrain::kernels {

/// The tuned variants take this many tokens at once, and backward needs one state for each chunk.
constexpr int64_t kDeltaChunk = 64;
/// It is added to the squared length of a query or a key.
constexpr float kDeltaNormEps = 1e-6F;

/// Each is float32 [batch, seq, value_heads]. A decay of 0 starts a document.
struct DeltaGates {
  at::Tensor decay;
  at::Tensor beta;
};

/// What the gates are made of: `decay = exp(-exp(a_log) softplus(a + dt_bias))`, and
/// `beta = sigmoid(b)`. There are so few of them that all devices share one form in ATen.
struct DeltaGateInputs {
  at::Tensor a;        ///< [batch, seq, value_heads]
  at::Tensor b;        ///< like `a`
  at::Tensor a_log;    ///< float32 [value_heads]
  at::Tensor dt_bias;  ///< like `a_log`
};

/// `offsets` is as in ConvInputs.
DeltaGates delta_gates_forward(const DeltaGateInputs& inputs, const at::Tensor& offsets);
/// Returns float32 gradients. `grads` is as `delta_rule_backward` writes it.
DeltaGateInputs delta_gates_backward(const DeltaGates& grads, const DeltaGateInputs& inputs);

/// The tokens of the delta rule, or their gradients.
struct DeltaTokens {
  /// Throws unless the tensors fit together, and fit that state.
  void check(const at::Tensor& state) const;
  /// Returns views of `count` tokens, or of as many as there are, from `first` on.
  [[nodiscard]] DeltaTokens slice(int64_t first, int64_t count) const;
  [[nodiscard]] int64_t length() const { return heads.q.size(1); }
  /// Returns how many consecutive value heads share one head of queries and keys.
  [[nodiscard]] int64_t group() const { return heads.v.size(2) / heads.q.size(2); }

  Qkv heads;  ///< The values have their own number of heads and their own width.
  DeltaGates gates;
};

/// Overwrites `out`, which is shaped like the values, and takes `state` past the tokens. That is
/// contiguous float32 [batch, value_heads, key_dim, value_dim]. If `keeps_states`, it returns the
/// state before each chunk, as [chunks, batch, value_heads, key_dim, value_dim].
MESHTRAIN_KERNEL(at::Tensor, delta_rule_forward, const at::Tensor& out, const at::Tensor& state,
                 const DeltaTokens& inputs, bool keeps_states);

/// Overwrites `gradients`, and takes `grad_state` from after the tokens to before them. The decays
/// get the gradients of their logarithms, which stay finite where a decay is 0.
MESHTRAIN_KERNEL(void, delta_rule_backward, const DeltaTokens& gradients,
                 const at::Tensor& grad_state, const at::Tensor& grad_out,
                 const DeltaTokens& inputs, const at::Tensor& chunk_states);

}  // namespace meshtrain::kernels
