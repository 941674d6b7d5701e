#include "nn/router.h"

#include <ATen/ops/arange.h>

#include <cmath>

#include "nn/detail/token_dispatch.h"

namespace meshtrain::nn {
namespace {

at::Tensor normalized(const at::Tensor& scores) {
  // Sigmoids may all underflow. This is the guard of DeepSeek's own code.
  return scores.div(scores.sum(1, /*keepdim=*/true).add(1e-20));
}

}  // namespace

Router::Router(Module& parent, std::string_view name, int64_t dim, RoutingRule rule, Init init,
               const Buffer& bias)
    : Module(parent, name),
      rule_(rule),
      bias_(&bias),
      gate_(*this, "gate", dim, rule.experts, init),
      balance_loss_(*this, "balance_loss", 0) {
  gate_.weight().keep_in_float32();
}

void Router::add_logit_bias() {
  Parameter& bias = add_parameter("gate.bias", {rule_.experts}, Init::zeros());
  bias.keep_in_float32();
  gate_.set_bias(bias);
}

void Router::set_balance_loss(double weight, int64_t routers) {
  routers_ = routers;
  balance_loss_.set_weight(weight * static_cast<double>(routers));
}

Routing Router::forward(Tape& tape, const at::Tensor& x) {
  const at::Tensor logits = gate_.forward(tape, x.to(at::kFloat));
  const bool is_softmax = rule_.score == RoutingRule::Score::kSoftmax;
  const at::Tensor scores = is_softmax ? logits.softmax(1) : logits.sigmoid();
  const auto [choices, shares] =
      tape.decide_once<Decision>([&] { return decide(tape, scores.detach()); });
  if (shares.defined()) add_balance_loss(tape, is_softmax ? scores : normalized(scores), shares);
  const at::Tensor chosen = scores.gather(1, choices);
  return {.choices = choices,
          .weights = (rule_.normalizes ? normalized(chosen) : chosen).mul(rule_.scale)};
}

at::Tensor Router::choose(const at::Tensor& scores) const {
  const at::Tensor biased = scores.add(bias_->value());
  if (rule_.chosen_groups < rule_.groups) {
    const at::Tensor by_group = biased.view({-1, rule_.groups, rule_.experts / rule_.groups});
    const at::Tensor merits =
        std::get<0>(by_group.topk(std::min<int64_t>(2, by_group.size(2)))).sum(2);
    const at::Tensor passed_over =
        merits.new_ones(merits.sizes(), at::kBool)
            .scatter_(1, std::get<1>(merits.topk(rule_.chosen_groups)), 0);
    by_group.masked_fill_(passed_over.unsqueeze(2), -INFINITY);
  }
  return std::get<1>(biased.topk(rule_.top_k));
}

at::Tensor Router::sample_of_each_token(const Tape& tape, int64_t tokens) const {
  const at::Tensor& ids = tape.batch().tokens;
  if (ids.is_meta()) return ids.new_empty({tokens});
  return at::arange(token_part_ * tokens, (token_part_ + 1) * tokens, ids.options())
      .floor_divide(ids.size(1));
}

Router::Decision Router::decide(const Tape& tape, const at::Tensor& scores) const {
  const at::Tensor choices = choose(scores);
  if (!tape.wants_gradients()) return {.choices = choices};
  const int64_t samples = tape.batch().tokens.size(0);
  const at::Tensor pairs =
      choices.add(sample_of_each_token(tape, choices.size(0)).unsqueeze(1), rule_.experts);
  const at::Tensor counts = count_keys(pairs, samples * rule_.experts).view({samples, -1});
  tape.accumulate(*bias_, counts.sum(0));
  for (const AllReduce& sum : sample_splits_) sum(counts);
  return {.choices = choices, .shares = counts.div(counts.sum(1, /*keepdim=*/true))};
}

// A sample's loss is `experts * sum(shares * mean score)`. Given the shares that is linear in the
// scores, so each rank adds its own tokens' terms.
void Router::add_balance_loss(Tape& tape, const at::Tensor& scores,
                              const at::Tensor& shares) const {
  const int64_t tokens = scores.size(0);
  const at::Tensor factors = shares.index_select(0, sample_of_each_token(tape, tokens));
  // The step's sums are divided by its targets, so a token without one must add nothing.
  if (const at::Tensor& targets = tape.batch().targets; targets.defined())
    factors.masked_fill_(targets.reshape({-1, 1}).narrow(0, token_part_ * tokens, tokens).lt(0), 0);
  const at::Tensor sum =
      (balance_loss_.weight() == 0 ? scores.detach() : scores).mul(factors).sum();
  balance_loss_.add(tape,
                    sum.mul(static_cast<double>(rule_.experts) / static_cast<double>(routers_)));
}

}  // namespace meshtrain::nn
