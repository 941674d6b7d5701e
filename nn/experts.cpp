#include "nn/experts.h"

#include "kernels/sum_rows.h"
#include "kernels/swiglu.h"
#include "nn/detail/token_dispatch.h"

namespace meshtrain::nn {
namespace {

using kernels::GatheredRows;

/// `grads` are those of each weight's outputs.
void queue_stack_gradients(Tape& tape, std::vector<std::pair<Parameter*, GatheredRows>> grads,
                           const GatheredRows& x, const kernels::RowGroups& groups) {
  std::erase_if(grads, [](const auto& one) { return one.first->is_frozen(); });
  if (grads.empty()) return;
  tape.queue_weight_gradient([grads, x, groups] {
    std::vector<kernels::StackGradient> targets;
    targets.reserve(grads.size());
    for (const auto& [weight, grad] : grads) {
      const auto [out, write] = weight->claim_gradient();
      targets.push_back({.out = out, .write = write, .grad = grad});
    }
    kernels::grouped_weight_gradients(targets, x, groups);
  });
}

}  // namespace

/// What the two leaves of one forward share. The first starts the dispatch, and the second waits
/// for it. In backward the second starts to send the gradients back, and the first waits.
struct Experts::Pass {
  struct Activations {
    at::Tensor tokens;  ///< as they arrived
    Permutation order;
    // A row for each token of each expert.
    at::Tensor weights;
    at::Tensor gate;
    at::Tensor up;
    at::Tensor hidden;
  };

  Tensors wait() { return std::exchange(in_flight, nullptr)(); }

  TokenDispatch dispatch;
  TokenDispatch::Arrival in_flight;
  Activations saved;
};

Experts::Experts(Module& parent, std::string_view name, const RoutingRule& rule, int64_t dim,
                 int64_t hidden, Init init, Init output_init)
    : Module(parent, name),
      w1_(&add_parameter("w1", {rule.experts, hidden, dim}, init)),
      w3_(&add_parameter("w3", {rule.experts, hidden, dim}, output_init)),
      w2_(&add_parameter("w2", {rule.experts, dim, hidden}, output_init)) {
  for (Parameter* stack : {w1_, w3_, w2_}) stack->set_active_numel(rule.top_k * hidden * dim);
}

at::Tensor Experts::forward(Tape& tape, const at::Tensor& x, const Routing& routing,
                            c10::function_ref<at::Tensor()> base) {
  GemmSlot().check_input(x, *w1_);
  const int64_t experts = w1_->shape().front();
  const ExpertExchange* ranks = strategy_.ranks.get();
  const at::Tensor choices = strategy_.tokens.gather(routing.choices);
  const auto counts =
      tape.decide_once<DispatchCounts>([&] { return DispatchCounts::of(choices, experts, ranks); });
  const auto pass = std::make_shared<Pass>(Pass{.dispatch = {choices, experts, counts, ranks}});
  // An empty tensor, by which autograd knows that the second leaf follows from the first.
  const at::Tensor link = apply_leaf({x, routing.weights}, [&](const Tensors& inputs) {
    return dispatch(pass, inputs, choices);
  })[0];
  return tape.apply({this}, {link, base()}, [&](const Tensors& inputs) {
    return compute_and_combine(tape, pass, inputs[1].contiguous());
  })[0];
}

LeafResult Experts::dispatch(const std::shared_ptr<Pass>& pass, const Tensors& inputs,
                             const at::Tensor& choices) const {
  const ExchangeSlot& tokens = strategy_.tokens;
  pass->in_flight =
      pass->dispatch.start_dispatch({tokens.gather(inputs[0]), tokens.gather(inputs[1]), choices});
  const auto receive_gradients = [pass, &tokens](const Tensors& /*of_link*/) {
    const Tensors grads = pass->wait();
    return Tensors{tokens.sum(grads[0]), tokens.sum(grads[1])};
  };
  return {.outputs = {inputs[0].new_empty({0})}, .backward = receive_gradients};
}

LeafResult Experts::compute_and_combine(Tape& tape, const std::shared_ptr<Pass>& pass,
                                        const at::Tensor& base) const {
  const TokenDispatch& dispatch = pass->dispatch;
  const Tensors arrived = pass->wait();
  const Permutation order = dispatch.by_expert(arrived[2]);
  const at::Tensor weights = arrived[1].flatten().index_select(0, order.entries);
  const Tensors gate_and_up = tape.costly([&] {
    return kernels::grouped_matmul({arrived[0], order.rows}, {w1_->value().mT(), w3_->value().mT()},
                                   dispatch.groups());
  });
  const at::Tensor hidden =
      kernels::weighted_swiglu_forward(gate_and_up[0], gate_and_up[1], weights);
  const Tensors out = tape.costly([&]() -> Tensors {
    // The base joins the last sum, which is the one over this rank's own tokens.
    const bool is_split = !strategy_.tokens.empty();
    const at::Tensor none;
    const at::Tensor own_sums = kernels::sum_rows(
        kernels::grouped_matmul_sum({hidden}, {w2_->value().mT()}, dispatch.groups()), order.slots,
        dispatch.is_local() && !is_split ? base : none);
    const at::Tensor sums = dispatch.start_combine({own_sums}, is_split ? none : base)()[0];
    return {is_split ? strategy_.tokens.sum(sums).add_(base) : sums};
  });
  pass->saved = {.tokens = arrived[0],
                 .order = order,
                 .weights = weights,
                 .gate = gate_and_up[0],
                 .up = gate_and_up[1],
                 .hidden = hidden};
  const auto start_backward = [this, &tape, pass](const Tensors& grads) {
    backward(tape, *pass, grads[0]);
    return Tensors{grads[0].new_empty({0}), grads[0]};
  };
  return {.outputs = out, .backward = start_backward, .saved = {arrived[0]}};
}

void Experts::backward(Tape& tape, Pass& pass, const at::Tensor& grad) const {
  const auto [tokens, order, weights, gate, up, hidden] = std::exchange(pass.saved, {});
  const kernels::RowGroups& groups = pass.dispatch.groups();
  const GatheredRows grad_out{pass.dispatch.start_dispatch({strategy_.tokens.gather(grad)})()[0],
                              order.rows};
  const kernels::WeightedSwigluGradients inner = kernels::weighted_swiglu_backward(
      kernels::grouped_matmul(grad_out, {w2_->value()}, groups)[0], gate, up, weights);
  const at::Tensor grad_tokens = kernels::sum_rows(
      kernels::grouped_matmul_sum({inner.gate, inner.up}, {w1_->value(), w3_->value()}, groups),
      order.slots, {});
  const at::Tensor grad_weights =
      weights.new_zeros({order.slots.numel()}).scatter_(0, order.entries, inner.weights);
  pass.in_flight =
      pass.dispatch.start_combine({grad_tokens, grad_weights.view(order.slots.sizes())});
  queue_stack_gradients(tape, {{w2_, grad_out}}, {hidden}, groups);
  queue_stack_gradients(tape, {{w1_, {inner.gate}}, {w3_, {inner.up}}}, {tokens, order.rows},
                        groups);
}

}  // namespace meshtrain::nn
