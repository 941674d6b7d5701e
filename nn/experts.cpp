#include "nn/experts.h"

#include "kernels/gated_activation.h"
#include "kernels/sum_rows.h"
#include "nn/detail/expert_biases.h"
#include "nn/detail/product.h"
#include "nn/detail/token_dispatch.h"

namespace meshtrain::nn {

/// What the two leaves of one forward share. The first starts the dispatch, and the second waits
/// for it. In backward the second starts to send the gradients back, and the first waits.
struct Experts::Pass {
  struct Activations {
    at::Tensor tokens;  ///< as they arrived
    Permutation order;
    // The rest have a row for each token of each expert.
    RowBiases biases;
    kernels::GatedRows gated;
    at::Tensor hidden;
  };

  Tensors wait() { return std::exchange(in_flight, nullptr)(); }

  TokenDispatch dispatch;
  GroupedProduct gate_and_up;
  GroupedProduct down;
  TokenDispatch::Arrival in_flight;
  Activations saved;
};

Experts::Experts(Module& parent, std::string_view name, const RoutingRule& rule, int64_t dim,
                 int64_t hidden, Init init, Init output_init)
    : Module(parent, name),
      w1_(*this, add_parameter("w1", {rule.experts, hidden, dim}, init), "w1."),
      w3_(*this, add_parameter("w3", {rule.experts, hidden, dim}, output_init), "w3."),
      w2_(*this, add_parameter("w2", {rule.experts, dim, hidden}, output_init), "w2.") {
  for (Parameter* stack : parameters()) stack->set_active_numel(rule.top_k * hidden * dim);
}

void Experts::add_biases() {
  const auto bias_of = [this](const char* name, const ProjectionSlot& slot) {
    const std::vector<int64_t>& shape = slot.weight().shape();
    Parameter& bias = add_parameter(name, {shape[0], shape[1]}, Init::zeros());
    bias.set_active_numel(slot.weight().active_numel() / shape[2]);
    return &bias;
  };
  biases_ = {
      .w1 = bias_of("w1.bias", w1_), .w3 = bias_of("w3.bias", w3_), .w2 = bias_of("w2.bias", w2_)};
}

at::Tensor Experts::forward(Tape& tape, const at::Tensor& x, const Routing& routing,
                            c10::function_ref<at::Tensor()> base) {
  w1_.check_input(x);
  const int64_t experts = w1_.weight().shape().front();
  const ExpertExchange* ranks = strategy_.ranks.get();
  const at::Tensor choices = strategy_.tokens.gather(routing.choices);
  const auto counts =
      tape.decide_once<DispatchCounts>([&] { return DispatchCounts::of(choices, experts, ranks); });
  const auto pass = std::make_shared<Pass>(Pass{.dispatch = {choices, experts, counts, ranks},
                                                .gate_and_up = {{&w1_, &w3_}, counts.groups},
                                                .down = {{&w2_}, counts.groups}});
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
  const RowBiases biases{.experts = biases_ ? dispatch.experts_of(arrived[2], order) : at::Tensor(),
                         .groups = dispatch.groups()};
  const auto project = [&]() -> Tensors {
    Tensors both = pass->gate_and_up.forward({arrived[0], order.rows});
    if (!biases_) return both;
    return {biases.added(both[0], *biases_->w1), biases.added(both[1], *biases_->w3)};
  };
  const Tensors gate_and_up = tape.costly(project, &pass->gate_and_up.saved());
  const kernels::GatedRows gated{.gate = gate_and_up[0], .up = gate_and_up[1], .weights = weights};
  const at::Tensor hidden = kernels::gated_forward(gated, activation_);
  const auto project_and_combine = [&]() -> Tensors {
    const at::Tensor rows = pass->down.forward({hidden})[0];
    if (const Parameter* bias = output_bias())
      rows.addcmul_(biases.of_rows(*bias), weights.unsqueeze(1));
    // The base joins the last sum, which is the one over this rank's tokens.
    const bool is_split = !strategy_.tokens.empty();
    const at::Tensor none;
    const at::Tensor local_sums =
        kernels::sum_rows(rows, order.slots, dispatch.is_local() && !is_split ? base : none);
    const at::Tensor sums = dispatch.start_combine({local_sums}, is_split ? none : base)()[0];
    return {is_split ? strategy_.tokens.sum(sums).add_(base) : sums};
  };
  const Tensors out = tape.costly(project_and_combine, &pass->down.saved());
  pass->saved = {
      .tokens = arrived[0], .order = order, .biases = biases, .gated = gated, .hidden = hidden};
  const auto start_backward = [this, &tape, pass](const Tensors& grads) {
    backward(tape, *pass, grads[0]);
    return Tensors{grads[0].new_empty({0}), grads[0]};
  };
  return {.outputs = out, .backward = start_backward, .saved = {arrived[0]}};
}

void Experts::backward(Tape& tape, Pass& pass, const at::Tensor& grad) const {
  const auto [tokens, order, biases, gated, hidden] = std::exchange(pass.saved, {});
  const kernels::GatheredRows grad_out{
      pass.dispatch.start_dispatch({strategy_.tokens.gather(grad)})()[0], order.rows};
  const kernels::GatedRows inner =
      kernels::gated_gradients(pass.down.input_gradient({grad_out}), gated, activation_);
  if (const Parameter* bias = output_bias())
    inner.weights.add_(
        biases.of_rows(*bias).mul_(grad_out.gathered()).sum(1, /*keepdim=*/false, at::kFloat));
  const at::Tensor grad_tokens = kernels::sum_rows(
      pass.gate_and_up.input_gradient({{inner.gate}, {inner.up}}), order.slots, {});
  const at::Tensor grad_weights =
      inner.weights.new_zeros({order.slots.numel()}).scatter_(0, order.entries, inner.weights);
  pass.in_flight =
      pass.dispatch.start_combine({grad_tokens, grad_weights.view(order.slots.sizes())});
  pass.down.queue_gradients(tape, {grad_out}, {hidden});
  pass.gate_and_up.queue_gradients(tape, {{inner.gate}, {inner.up}}, {tokens, order.rows});
  if (!biases_) return;
  biases.queue_gradient(tape, *biases_->w1, {inner.gate});
  biases.queue_gradient(tape, *biases_->w3, {inner.up});
  if (Parameter* bias = output_bias()) biases.queue_gradient(tape, *bias, grad_out, gated.weights);
}

}  // namespace meshtrain::nn
