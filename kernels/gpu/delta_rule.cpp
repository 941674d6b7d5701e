// The chunked delta rule as batched float32 products in ATen, with the formulas and the names of
// kernels/cpu/delta_rule.cpp. Only the state goes from chunk to chunk in a loop.

#include "kernels/delta_rule.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>

#include <algorithm>

#include "kernels/detail/unit_heads.h"
#include "kernels/operands.h"

namespace meshtrain::kernels::gpu {
namespace {

/// Returns how many chunks are taken at once. The limit keeps the temporaries to some 300 MB,
/// whatever the length.
int64_t chunks_in_span(const at::Tensor& state) {
  const int64_t elements =
      state.size(0) * state.size(1) * kDeltaChunk * std::max(state.size(2), state.size(3));
  return std::clamp<int64_t>((1 << 22) / std::max<int64_t>(elements, 1), 1, 16);
}

/// Turns [batch, seq, heads, width] into float32 [chunks, batch * heads, kDeltaChunk, width].
at::Tensor in_chunks(const at::Tensor& x, double padding = 0) {
  const int64_t missing = round_up(x.size(1), kDeltaChunk) - x.size(1);
  return at::constant_pad_nd(x.to(at::kFloat), {0, 0, 0, 0, 0, missing}, padding)
      .unflatten(1, {-1, kDeltaChunk})
      .permute({1, 0, 3, 2, 4})
      .contiguous()
      .flatten(1, 2);
}

/// Undoes `in_chunks`, for the batch and the length of `like`.
at::Tensor in_tokens(const at::Tensor& chunks, const at::Tensor& like) {
  return chunks.unflatten(1, {like.size(0), -1})
      .permute({1, 0, 3, 2, 4})
      .flatten(1, 2)
      .narrow(1, 0, like.size(1));
}

at::Tensor row_dots(const at::Tensor& a, const at::Tensor& b) {
  return a.mul(b).sum(-1, /*keepdim=*/true);
}

/// Returns the inverse of I + `lower`, by joining the inverses of ever larger diagonal blocks.
/// Unlike a power series, that has no large terms that cancel.
at::Tensor inverse_of_unit_lower(const at::Tensor& lower) {
  const at::Tensor index = at::arange(kDeltaChunk, lower.options().dtype(at::kLong));
  const at::Tensor differing_bits = index.unsqueeze(1).bitwise_xor(index);
  at::Tensor inverse = differing_bits.eq(0).to(at::kFloat).sub(lower.mul(differing_bits.eq(1)));
  for (int64_t size = 2; size < kDeltaChunk; size *= 2) {
    const at::Tensor joints = lower.mul(differing_bits.bitwise_and(-size).eq(size));
    inverse = inverse.sub(inverse.matmul(joints).matmul(inverse));
  }
  return inverse;
}

/// All that a span of chunks has without its states.
struct ChunkSpan {
  explicit ChunkSpan(const DeltaTokens& tokens)
      : queries(UnitHeads::queries(tokens)),
        keys(UnitHeads::keys(tokens)),
        q(in_chunks(queries.values())),
        k(in_chunks(keys.values())),
        v(in_chunks(tokens.heads.v)),
        beta(in_chunks(tokens.gates.beta.unsqueeze(3))) {
    const at::Tensor decay = in_chunks(tokens.gates.decay.unsqueeze(3), 1);
    const at::Tensor below = decay.new_ones({kDeltaChunk, kDeltaChunk}).tril_(-1);
    between = decay.mul(below).add_(below.neg().add_(1)).cumprod(2).tril_();
    from_start = decay.cumprod(2);
    to_end = between.slice(2, kDeltaChunk - 1).mT();
    whole_decay = from_start.slice(2, kDeltaChunk - 1);
    overlaps = k.matmul(k.mT()).mul_(between).tril_(-1);
    scores = q.matmul(k.mT()).mul_(between);
    inverse = inverse_of_unit_lower(overlaps.mul(beta));
    recalling_keys = inverse.matmul(k.mul(from_start.mul(beta)));
    writing_keys = k.mul(to_end);
  }

  [[nodiscard]] int64_t chunks() const { return q.size(0); }

  UnitHeads queries;
  UnitHeads keys;
  at::Tensor q, k, v, beta;
  at::Tensor between, from_start, to_end, whole_decay;
  at::Tensor overlaps;  ///< of a key with each earlier one, decayed
  at::Tensor scores;
  at::Tensor inverse;
  at::Tensor recalling_keys;  ///< Their product with the state is what the updates lose to it.
  at::Tensor writing_keys;
};

/// `state` is [batch * heads, key_dim, value_dim], and `states` has one of those for each chunk.
void span_forward(const at::Tensor& out, const at::Tensor& state, const at::Tensor& states,
                  const ChunkSpan& span) {
  const at::Tensor updates = span.inverse.matmul(span.v.mul(span.beta));
  for (int64_t chunk = 0; chunk < span.chunks(); ++chunk) {
    states[chunk].copy_(state);
    updates[chunk].baddbmm_(span.recalling_keys[chunk], state, 1, -1);
    state.mul_(span.whole_decay[chunk]).baddbmm_(span.writing_keys[chunk].mT(), updates[chunk]);
  }
  out.copy_(in_tokens(span.q.matmul(states).mul_(span.from_start).add_(span.scores.matmul(updates)),
                      out));
}

/// Takes `grad_state` back through the span, and adds the later tokens' share to `grad_updates`.
/// Returns the gradient of the state after each chunk.
at::Tensor pass_back_state(const at::Tensor& grad_state, const at::Tensor& grad_updates,
                           const at::Tensor& grad_out, const ChunkSpan& span) {
  const at::Tensor from_outputs = span.q.mul(span.from_start).mT().matmul(grad_out);
  at::Tensor grad_states = from_outputs.new_empty(from_outputs.sizes());
  for (int64_t chunk = span.chunks() - 1; chunk >= 0; --chunk) {
    grad_states[chunk].copy_(grad_state);
    grad_updates[chunk].baddbmm_(span.writing_keys[chunk], grad_state);
    grad_state.copy_(from_outputs[chunk]
                         .addcmul_(grad_state, span.whole_decay[chunk])
                         .baddbmm_(span.recalling_keys[chunk].mT(), grad_updates[chunk], 1, -1));
  }
  return grad_states;
}

/// Sums each row with all later ones. LibTorch's cumulative sum on a GPU does not repeat its bits.
at::Tensor sums_from(const at::Tensor& rows) {
  return rows.new_ones({kDeltaChunk, kDeltaChunk}).triu_().matmul(rows);
}

void span_backward(const DeltaTokens& gradients, const at::Tensor& grad_state,
                   const at::Tensor& grad_out, const at::Tensor& states, const ChunkSpan& span) {
  const at::Tensor errors = span.v.sub(span.k.matmul(states).mul_(span.from_start));
  const at::Tensor updates = span.inverse.matmul(errors.mul(span.beta));
  const at::Tensor grad_updates = span.scores.mT().matmul(grad_out);
  const at::Tensor grad_states = pass_back_state(grad_state, grad_updates, grad_out, span);
  const at::Tensor solved = span.inverse.mT().matmul(grad_updates);
  const at::Tensor grad_v = solved.mul(span.beta);
  const at::Tensor grad_scores = grad_out.matmul(updates.mT());
  const at::Tensor grad_system = solved.matmul(updates.mT()).neg_().tril_(-1);
  const at::Tensor grad_qk = grad_scores.mul(span.between);
  const at::Tensor grad_kk = grad_system.mul(span.beta).mul_(span.between);
  const at::Tensor q_by_state = grad_out.matmul(states.mT()).mul_(span.from_start);
  const at::Tensor k_by_state = grad_v.matmul(states.mT()).mul_(span.from_start).neg_();
  const at::Tensor k_by_writing = updates.matmul(grad_states.mT()).mul_(span.to_end);

  const at::Tensor pairs =
      grad_scores.mul(span.scores).addcmul_(grad_system.mul(span.beta), span.overlaps);
  const at::Tensor grad_decay =
      sums_from(pairs)
          .add_(row_dots(span.k, k_by_writing).mT())
          .tril_(-1)
          .sum(3, /*keepdim=*/true)
          .add_(sums_from(row_dots(span.q, q_by_state).add_(row_dots(span.k, k_by_state))))
          .addcmul_(grad_states.mul(states).sum({2, 3}, /*keepdim=*/true), span.whole_decay);
  const at::Tensor grad_beta = row_dots(solved, errors).add_(row_dots(grad_system, span.overlaps));
  const at::Tensor grad_q = grad_qk.matmul(span.k).add_(q_by_state);
  const at::Tensor grad_k = grad_qk.mT()
                                .matmul(span.q)
                                .add_(grad_kk.add(grad_kk.mT()).matmul(span.k))
                                .add_(k_by_state)
                                .add_(k_by_writing);

  const auto& [q, k, v] = gradients.heads;
  q.copy_(span.queries.backward(in_tokens(grad_q, v)));
  k.copy_(span.keys.backward(in_tokens(grad_k, v)));
  v.copy_(in_tokens(grad_v, v));
  gradients.gates.decay.copy_(in_tokens(grad_decay, v).squeeze(3));
  gradients.gates.beta.copy_(in_tokens(grad_beta, v).squeeze(3));
}

}  // namespace

at::Tensor delta_rule_forward(const at::Tensor& out, const at::Tensor& state,
                              const DeltaTokens& inputs, bool keeps_states) {
  inputs.check(state);
  const at::Tensor states = shapes::delta_rule_forward(out, state, inputs, /*keeps_states=*/true);
  const int64_t chunks = chunks_in_span(state);
  for (int64_t chunk = 0; chunk < states.size(0); chunk += chunks) {
    const int64_t first = chunk * kDeltaChunk;
    const int64_t count = chunks * kDeltaChunk;
    span_forward(out.slice(1, first, first + count), state.flatten(0, 1),
                 states.slice(0, chunk, chunk + chunks).flatten(1, 2),
                 ChunkSpan(inputs.slice(first, count)));
  }
  return keeps_states ? states : at::Tensor();
}

void delta_rule_backward(const DeltaTokens& gradients, const at::Tensor& grad_state,
                         const at::Tensor& grad_out, const DeltaTokens& inputs,
                         const at::Tensor& chunk_states) {
  inputs.check(grad_state);
  const int64_t chunks = chunks_in_span(grad_state);
  for (int64_t chunk = round_up(chunk_states.size(0), chunks) - chunks; chunk >= 0;
       chunk -= chunks) {
    const int64_t first = chunk * kDeltaChunk;
    const int64_t count = chunks * kDeltaChunk;
    span_backward(gradients.slice(first, count), grad_state.flatten(0, 1),
                  in_chunks(grad_out.slice(1, first, first + count)),
                  chunk_states.slice(0, chunk, chunk + chunks).flatten(1, 2),
                  ChunkSpan(inputs.slice(first, count)));
  }
}

}  // namespace meshtrain::kernels::gpu
