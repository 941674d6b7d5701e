#include "models/feed_forward.h"

#include "parallel/expert/expert_parallel.h"
#include "parallel/tensor/styles.h"

namespace meshtrain::models::common {
namespace {

nn::Activation activation_of(ModelSizes sizes) {
  using Kind = nn::Activation::Kind;
  if (sizes.activation == "swiglu") return {.kind = Kind::kSwiglu};
  if (sizes.activation == "geglu") return {.kind = Kind::kGeglu};
  sizes.settle_activation();
  return {.kind = Kind::kClampedSwiglu,
          .limit = static_cast<float>(sizes.swiglu_limit),
          .alpha = static_cast<float>(sizes.swiglu_alpha)};
}

nn::RoutingRule routing_of(const ModelSizes& sizes) {
  using Score = nn::RoutingRule::Score;
  return {.experts = sizes.num_experts,
          .top_k = sizes.top_k,
          .score = sizes.score_func == "sigmoid" ? Score::kSigmoid : Score::kSoftmax,
          .normalizes = sizes.route_norm,
          .scale = sizes.route_scale,
          .groups = sizes.num_expert_groups,
          .chosen_groups = sizes.num_limited_groups};
}

}  // namespace

GatedMlp::GatedMlp(nn::Module& parent, std::string_view name, const ModelSizes& sizes,
                   int64_t hidden, nn::Init output_init)
    : WithBiases(parent, name),
      w1_(*this, "w1", sizes.dim, hidden, block_init()),
      w3_(*this, "w3", sizes.dim, hidden, output_init),
      w2_(*this, "w2", hidden, sizes.dim, output_init),
      activation_(activation_of(sizes)) {
  if (sizes.mlp_bias) add_biases({&w1_, &w3_, &w2_});
}

at::Tensor GatedMlp::forward(nn::Tape& tape, const at::Tensor& x, const at::Tensor& residual) {
  const nn::Tensors gate_and_up = nn::Linear::forward_together(tape, x, {&w1_, &w3_});
  return w2_.forward(tape, nn::gated_activation(gate_and_up[0], gate_and_up[1], activation_),
                     residual);
}

FeedForward::FeedForward(nn::Module& block, ModelSizes sizes, int64_t layer, nn::Init output_init) {
  if (!sizes.is_sparse(layer)) {
    dense_.emplace(block, "feed_forward", sizes, sizes.ffn_hidden_dim, output_init);
    return;
  }
  sizes.moe_pattern.clear();  // Settling it would go through all layers for each layer.
  sizes.settle_experts();
  routed_.emplace(block, "moe", routing_of(sizes), sizes.dim, sizes.moe_inter_dim, block_init(),
                  output_init);
  routed_->experts().set_activation(activation_of(sizes));
  if (sizes.mlp_bias) routed_->experts().add_biases();
  if (sizes.router_bias) routed_->router().add_logit_bias();
  if (sizes.num_shared_experts == 0) return;
  dense_.emplace(*routed_, "shared_experts", sizes, sizes.shared_inter_dim, output_init);
  if (sizes.shared_expert_gate)
    shared_gate_.emplace(*routed_, "shared_gate", sizes.dim, 1, block_init());
}

at::Tensor FeedForward::forward(nn::Tape& tape, const at::Tensor& x, const at::Tensor& residual) {
  const auto base = [&] { return dense_part(tape, x, residual); };
  return routed_ ? routed_->forward(tape, x, base) : base();
}

at::Tensor FeedForward::dense_part(nn::Tape& tape, const at::Tensor& x,
                                   const at::Tensor& residual) {
  if (!dense_) return residual.defined() ? residual : x.new_zeros(x.sizes());
  if (!shared_gate_) return dense_->forward(tape, x, residual);
  const at::Tensor open = shared_gate_->forward(tape, x).sigmoid();
  const at::Tensor shared = dense_->forward(tape, x);
  return residual.defined() ? residual.addcmul(shared, open) : shared.mul(open);
}

nn::Support FeedForward::support() const {
  nn::Support support = nn::Support::all();
  support.bitwise = !routed_;
  return support;
}

parallel::Plan feed_forward_plan(const ModelSizes& sizes) {
  parallel::Plan plan;
  const auto add_mlp = [&](const std::string& name) {
    plan.emplace_back(name + ".w1", parallel::colwise());
    plan.emplace_back(name + ".w3", parallel::colwise());
    plan.emplace_back(name + ".w2", parallel::rowwise());
  };
  const int64_t sparse = sizes.sparse_layers();
  if (sparse < sizes.n_layers || sparse == 0) add_mlp("layers.*.feed_forward");
  if (sparse == 0) return plan;
  plan.emplace_back("layers.*.moe", parallel::expert_parallel());
  if (sizes.num_shared_experts == 0) return plan;
  add_mlp("layers.*.moe.shared_experts");
  if (sizes.shared_expert_gate)
    plan.emplace_back("layers.*.moe.shared_gate", parallel::sequence_parallel());
  return plan;
}

}  // namespace meshtrain::models::common
