// The convolution's tail and the delta rule's state each go through the stretches in a walk of
// their own. The tail's walk only copies, so the ranks convolve at the same time.

#include "nn/detail/delta_scan.h"

#include <ATen/ops/cat.h>

#include <algorithm>

namespace meshtrain::nn {
namespace {

using enum StateRelay::Order;

/// Returns the last tokens of `x`, as many as the tail has or as there are.
at::Tensor end_of(const at::Tensor& x, const at::Tensor& tail) {
  return x.slice(1, std::max<int64_t>(0, x.size(1) - tail.size(1)));
}

/// Moves the tail past `x`. If that is the shorter, some of the old tail stays.
void advance_tail(const at::Tensor& tail, const at::Tensor& x) {
  const at::Tensor fresh = end_of(x, tail);
  tail.copy_(at::cat({tail.slice(1, fresh.size(1)), fresh}, 1));
}

/// Takes `grad_tail` from after a stretch to before it, where the stretch's own `of_conv` joins it.
void pass_back_tail(const at::Tensor& grad_tail, const at::Tensor& grad_x,
                    const at::Tensor& of_conv) {
  const at::Tensor fresh = end_of(grad_x, grad_tail);
  const int64_t stayed = grad_tail.size(1) - fresh.size(1);
  fresh.add_(grad_tail.slice(1, stayed));
  of_conv.slice(1, fresh.size(1)).add_(grad_tail.slice(1, 0, stayed));
  grad_tail.copy_(of_conv);
}

}  // namespace

DeltaScan::DeltaScan(DeltaHeads heads, std::shared_ptr<const StateRelay> relay,
                     kernels::ConvInputs conv, kernels::DeltaGates gates)
    : heads_(heads), relay_(std::move(relay)), conv_(std::move(conv)), gates_(std::move(gates)) {}

Tensors DeltaScan::forward(bool keeps) const { return run(blank_memory(), keeps); }

at::Tensor DeltaScan::continue_from(Memory& memory) const {
  if (!memory.state.defined()) memory = blank_memory();
  return run(memory, /*keeps=*/false)[0];
}

Tensors DeltaScan::run(const Memory& memory, bool keeps) const {
  const at::Tensor& x = conv_.x;
  const int64_t stretches = relay_->stretches();
  Tensors tails(stretches);
  relay_->walk(kFirstToLast, memory.tail, [&](int64_t i) {
    tails[i] = memory.tail.clone();
    advance_tail(memory.tail, part(x, i));
  });
  Tensors convolved(stretches);
  for (int64_t i = 0; i < stretches; ++i)
    convolved[i] = kernels::causal_conv_forward(conv_of(i, tails[i]));

  Tensors results{x.new_empty({x.size(0), x.size(1), heads_.value_width()})};
  Tensors chunk_states(stretches);
  relay_->walk(kFirstToLast, memory.state, [&](int64_t i) {
    chunk_states[i] = kernels::delta_rule_forward(value_heads(part(results[0], i)), memory.state,
                                                  tokens_of(i, convolved[i], gates_), keeps);
  });
  if (!keeps) return results;
  for (const Tensors* kind : {&tails, &convolved, &chunk_states})
    results.insert(results.end(), kind->begin(), kind->end());
  return results;
}

DeltaScan::Gradients DeltaScan::backward(const at::Tensor& grad_x,
                                         const at::Tensor& grad_out) const {
  const int64_t stretches = relay_->stretches();
  const auto like = [](const at::Tensor& tensor) { return tensor.new_empty(tensor.sizes()); };
  Gradients result{.gates = {.decay = like(gates_.decay), .beta = like(gates_.beta)}};
  const Memory grad_memory = blank_memory();
  Tensors grad_convolved(stretches);
  relay_->walk(kLastToFirst, grad_memory.state, [&](int64_t i) {
    const at::Tensor& convolved = kept_[stretches + i];
    grad_convolved[i] = like(convolved);
    kernels::delta_rule_backward(tokens_of(i, grad_convolved[i], result.gates), grad_memory.state,
                                 value_heads(part(grad_out, i)), tokens_of(i, convolved, gates_),
                                 kept_[(2 * stretches) + i]);
  });

  Tensors grad_tails(stretches);
  for (int64_t i = 0; i < stretches; ++i) {
    const kernels::ConvGradients of_conv =
        kernels::causal_conv_backward(part(grad_x, i), grad_convolved[i], conv_of(i, kept_[i]));
    grad_tails[i] = of_conv.tail;
    result.taps = i == 0 ? of_conv.taps : result.taps.add(of_conv.taps);
  }
  relay_->walk(kLastToFirst, grad_memory.tail, [&](int64_t i) {
    pass_back_tail(grad_memory.tail, part(grad_x, i), grad_tails[i]);
  });
  return result;
}

DeltaScan::Memory DeltaScan::blank_memory() const {
  const at::Tensor& x = conv_.x;
  return {.tail = x.new_zeros({x.size(0), conv_.tap_count() - 1, x.size(2)}),
          .state =
              x.new_zeros({x.size(0), heads_.value, heads_.key_dim, heads_.value_dim}, at::kFloat)};
}

at::Tensor DeltaScan::part(const at::Tensor& tokens, int64_t stretch) const {
  const int64_t length = tokens.size(1) / relay_->stretches();
  return tokens.narrow(1, stretch * length, length);
}

at::Tensor DeltaScan::value_heads(const at::Tensor& values) const {
  return values.unflatten(2, {heads_.value, heads_.value_dim});
}

kernels::ConvInputs DeltaScan::conv_of(int64_t stretch, const at::Tensor& tail) const {
  return {.x = part(conv_.x, stretch),
          .tail = tail,
          .taps = conv_.taps,
          .offsets =
              conv_.offsets.defined() ? part(conv_.offsets, stretch).contiguous() : at::Tensor()};
}

kernels::DeltaTokens DeltaScan::tokens_of(int64_t stretch, const at::Tensor& convolved,
                                          const kernels::DeltaGates& gates) const {
  const Tensors qkv =
      convolved.split_with_sizes({heads_.key_width(), heads_.key_width(), heads_.value_width()}, 2);
  return {.heads = {.q = qkv[0].unflatten(2, {heads_.key, heads_.key_dim}),
                    .k = qkv[1].unflatten(2, {heads_.key, heads_.key_dim}),
                    .v = value_heads(qkv[2])},
          .gates = {.decay = part(gates.decay, stretch), .beta = part(gates.beta, stretch)}};
}

}  // namespace meshtrain::nn
