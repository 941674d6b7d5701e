#pragma once

#include <ATen/core/Tensor.h>

// Gated DeltaNet's parts, token by token in differentiable ATen. They share no code with the
// kernels or with their references. `starts` is [batch, seq], and true where a document starts.
namespace meshtrain::test {

/// The SiLU of the convolution of `x` [batch, seq, channels], which follows `tail`, with `taps`
/// [taps, channels].
at::Tensor plain_causal_conv(const at::Tensor& x, at::Tensor tail, const at::Tensor& taps,
                             const at::Tensor& starts);

/// Heads are [batch, seq, heads, width], and gates [batch, seq, value heads].
struct PlainDeltaTokens {
  at::Tensor q, k, v, log_decay, beta, starts;
};
/// Returns the outputs, and replaces `state` by the last one.
at::Tensor plain_delta_rule(const PlainDeltaTokens& tokens, at::Tensor& state);

/// `x` and `gate` end in one head's width.
at::Tensor plain_gated_norm(const at::Tensor& x, const at::Tensor& gate, const at::Tensor& weight,
                            double eps);

}  // namespace meshtrain::test
