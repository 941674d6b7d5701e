// The recurrence, one token at a time.

#include "kernels/delta_rule.h"

#include "kernels/detail/unit_heads.h"

namespace meshtrain::kernels::reference {
namespace {

/// The tokens in float32, with shapes that broadcast against a state: the queries and keys are
/// columns, the values are rows, and the gates are single numbers.
struct Recurrence {
  explicit Recurrence(const DeltaTokens& tokens)
      : q(UnitHeads::queries(tokens).values().unsqueeze(4).unbind(1)),
        k(UnitHeads::keys(tokens).values().unsqueeze(4).unbind(1)),
        v(tokens.heads.v.to(at::kFloat).unsqueeze(3).unbind(1)),
        decay(tokens.gates.decay.unsqueeze(3).unsqueeze(4).unbind(1)),
        beta(tokens.gates.beta.unsqueeze(3).unsqueeze(4).unbind(1)) {}

  /// Returns by how much the decayed state misses the token's value.
  [[nodiscard]] at::Tensor error(const at::Tensor& decayed, int64_t t) const {
    return v[t].sub(decayed.mul(k[t]).sum(2, /*keepdim=*/true));
  }
  [[nodiscard]] at::Tensor next_state(const at::Tensor& state, int64_t t) const {
    const at::Tensor decayed = state.mul(decay[t]);
    return decayed.addcmul(k[t], error(decayed, t).mul(beta[t]));
  }

  std::vector<at::Tensor> q, k, v, decay, beta;
};

void recur_backward(const DeltaTokens& gradients, const at::Tensor& grad_state,
                    const at::Tensor& grad_out, const DeltaTokens& inputs,
                    const at::Tensor& first_state) {
  const Recurrence tokens(inputs);
  std::vector<at::Tensor> states{first_state};
  for (int64_t t = 0; t < inputs.length(); ++t)
    states.push_back(tokens.next_state(states.back(), t));
  const at::Tensor grad_q = grad_state.new_empty(
      {grad_state.size(0), inputs.length(), grad_state.size(1), grad_state.size(2)});
  const at::Tensor grad_k = grad_q.new_empty(grad_q.sizes());
  for (int64_t t = inputs.length() - 1; t >= 0; --t) {
    const at::Tensor incoming = grad_out.select(1, t).to(at::kFloat).unsqueeze(2);
    grad_q.select(1, t).copy_(states[t + 1].mul(incoming).sum(3));
    grad_state.addcmul_(tokens.q[t], incoming);

    const at::Tensor decayed = states[t].mul(tokens.decay[t]);
    const at::Tensor error = tokens.error(decayed, t);
    const at::Tensor grad_update = grad_state.mul(tokens.k[t]).sum(2, /*keepdim=*/true);
    const at::Tensor grad_error = grad_update.mul(tokens.beta[t]);
    gradients.gates.beta.select(1, t).copy_(grad_update.mul(error).sum({2, 3}));
    gradients.heads.v.select(1, t).copy_(grad_error.squeeze(2));
    grad_k.select(1, t).copy_(
        grad_state.mul(error.mul(tokens.beta[t])).sub(decayed.mul(grad_error)).sum(3));
    grad_state.addcmul_(tokens.k[t], grad_error, -1);

    gradients.gates.decay.select(1, t).copy_(grad_state.mul(decayed).sum({2, 3}));
    grad_state.mul_(tokens.decay[t]);
  }
  gradients.heads.q.copy_(UnitHeads::queries(inputs).backward(grad_q));
  gradients.heads.k.copy_(UnitHeads::keys(inputs).backward(grad_k));
}

}  // namespace

at::Tensor delta_rule_forward(const at::Tensor& out, const at::Tensor& state,
                              const DeltaTokens& inputs, bool keeps_states) {
  at::Tensor chunk_states = shapes::delta_rule_forward(out, state, inputs, keeps_states);
  const Recurrence tokens(inputs);
  for (int64_t t = 0; t < inputs.length(); ++t) {
    if (keeps_states && t % kDeltaChunk == 0) chunk_states[t / kDeltaChunk].copy_(state);
    state.copy_(tokens.next_state(state, t));
    out.select(1, t).copy_(state.mul(tokens.q[t]).sum(2));
  }
  return chunk_states;
}

void delta_rule_backward(const DeltaTokens& gradients, const at::Tensor& grad_state,
                         const at::Tensor& grad_out, const DeltaTokens& inputs,
                         const at::Tensor& chunk_states) {
  for (int64_t chunk = chunk_states.size(0) - 1; chunk >= 0; --chunk) {
    const int64_t first = chunk * kDeltaChunk;
    recur_backward(gradients.slice(first, kDeltaChunk), grad_state,
                   grad_out.slice(1, first, first + kDeltaChunk), inputs.slice(first, kDeltaChunk),
                   chunk_states[chunk]);
  }
}

}  // namespace meshtrain::kernels::reference
