#include "tests/support/plain_model.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/polar.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>

#include <cmath>
#include <numbers>

#include "tests/support/plain_delta_net.h"

namespace meshtrain::test {
namespace {

using Model = models::ModelSpec;

at::Tensor normalize(const at::Tensor& x, const at::Tensor& weight, double eps,
                     const Model& model) {
  const at::Tensor gain = weight.to(at::kDouble).add(model.sizes.zero_centered_norms ? 1 : 0);
  return x.div(x.square().mean(-1, true).add(eps).sqrt()).mul(gain);
}

/// Whether a repeated pattern has that letter for the layer. An empty one has it everywhere.
bool is_marked(const std::string& pattern, int64_t layer, char letter) {
  return pattern.empty() || pattern[layer % pattern.size()] == letter;
}

bool has_window(const Model& model, int64_t layer) {
  return model.sizes.sliding_window > 0 && is_marked(model.sizes.window_pattern, layer, 'S');
}

double frequency(int64_t pair, int64_t width, const Model& model, int64_t layer, int64_t length) {
  const models::ModelSizes& sizes = model.sizes;
  const auto of_layer = [&](double with_window, double otherwise) {
    return has_window(model, layer) && with_window > 0 ? with_window : otherwise;
  };
  const double plain = 1 / std::pow(of_layer(sizes.window_rope_theta, sizes.rope_theta),
                                    2 * static_cast<double>(pair) / static_cast<double>(width));
  if (sizes.rope_type == "longrope") {
    const bool is_long = length > sizes.rope_original_context;
    return plain / (is_long ? sizes.rope_long_factors : sizes.rope_short_factors).at(pair);
  }
  const double stretched = plain / of_layer(sizes.window_rope_scaling, sizes.rope_scaling);
  if (sizes.rope_type == "linear") return stretched;
  const double wavelength = 2 * std::numbers::pi / plain;
  if (wavelength < 2048) return plain;
  if (wavelength > 8192) return stretched;
  const double smooth = ((8192 / wavelength) - 1) / 3;
  return ((1 - smooth) * stretched) + (smooth * plain);
}

/// `x` is [batch, heads, seq, head_dim].
at::Tensor rotate(const at::Tensor& x, const Model& model, int64_t layer) {
  if (!is_marked(model.sizes.rope_pattern, layer, 'R')) return x;
  const int64_t width = std::llround(static_cast<double>(x.size(3)) * model.sizes.rope_fraction);
  const at::Tensor frequencies = x.new_empty({width / 2});
  for (int64_t i = 0; i < frequencies.size(0); ++i)
    frequencies[i].fill_(frequency(i, width, model, layer, x.size(2)));
  const at::Tensor angles = at::arange(x.size(2), at::kDouble).outer(frequencies);
  const double factor = model.sizes.rope_attention_factor;
  const at::Tensor turns =
      at::polar(angles.new_full(angles.sizes(), factor > 0 ? factor : 1), angles);
  const at::Tensor pairs =
      at::view_as_complex(x.slice(3, 0, width).contiguous().unflatten(3, {-1, 2}));
  return at::cat({at::view_as_real(pairs.mul(turns)).flatten(3), x.slice(3, width)}, 3);
}

/// [batch, 1, query, key]
at::Tensor hidden_keys(const at::Tensor& tokens, const Model& model, int64_t layer) {
  const int64_t length = tokens.size(1);
  at::Tensor hidden = tokens.new_ones({tokens.size(0), 1, length, length}).triu(1).to(at::kBool);
  if (has_window(model, layer))
    hidden.logical_or_(tokens.new_ones({length, length}).tril(-model.sizes.sliding_window));
  for (int64_t sample = 0; model.keys.document_mask && sample < tokens.size(0); ++sample) {
    for (int64_t i = 0; i < length; ++i) {
      if (tokens[sample][i].item<int64_t>() != model.keys.eos_id) continue;
      hidden[sample][0].slice(0, i + 1).slice(1, 0, i + 1).fill_(true);
    }
  }
  return hidden;
}

/// What the routers of a forward pass leave beside the logits.
struct RouterResults {
  std::vector<at::Tensor> balance_losses;
  parallel::FullStateDict counts;
};

/// One block. Its tensors are [batch, seq, width], or [batch, heads, seq, head_dim].
struct PlainBlock {
  [[nodiscard]] std::string full(const std::string& name) const {
    return "layers." + std::to_string(layer) + "." + name;
  }
  [[nodiscard]] bool has(const std::string& name) const { return weights->contains(full(name)); }
  [[nodiscard]] at::Tensor get(const std::string& name) const {
    return weights->at(full(name)).to(at::kDouble);
  }
  [[nodiscard]] at::Tensor linear(const at::Tensor& x, const std::string& name) const {
    const at::Tensor product = x.matmul(get(name + ".weight").t());
    return has(name + ".bias") ? product.add(get(name + ".bias")) : product;
  }
  [[nodiscard]] at::Tensor norm(const at::Tensor& x, const std::string& name) const {
    return normalize(x, get(name + ".weight"), model->sizes.norm_eps, *model);
  }
  static at::Tensor heads(const at::Tensor& x, int64_t count) {
    return x.unflatten(2, {count, -1}).transpose(1, 2);
  }

  [[nodiscard]] std::vector<at::Tensor> grouped_qkv(const at::Tensor& x) const {
    const int64_t kv_heads = model->sizes.n_kv_heads;
    const auto normed_heads = [&](const std::string& name, int64_t count) {
      const std::string gain = "attention." + name + "_norm";
      const at::Tensor whole = linear(x, "attention.w" + name);
      if (model->sizes.qk_norm == "head") return norm(heads(whole, count), gain);
      return heads(model->sizes.qk_norm == "projection" ? norm(whole, gain) : whole, count);
    };
    const at::Tensor q = normed_heads("q", model->sizes.n_heads);
    const at::Tensor k = normed_heads("k", kv_heads);
    const int64_t group = q.size(1) / kv_heads;
    return {rotate(q, *model, layer), rotate(k, *model, layer).repeat_interleave(group, 1),
            heads(linear(x, "attention.wv"), kv_heads).repeat_interleave(group, 1)};
  }

  [[nodiscard]] std::vector<at::Tensor> latent_qkv(const at::Tensor& x) const {
    const int64_t count = model->sizes.n_heads;
    const int64_t plain = model->sizes.own.integer("qk_nope_head_dim");
    const int64_t rank = model->sizes.own.integer("kv_lora_rank");
    const auto widen = [&](const at::Tensor& narrow, const std::string& name) {
      const at::Tensor normed =
          normalize(narrow, get("attention." + name + "_norm.weight"), 1e-6, *model);
      return heads(linear(normed, "attention.w" + name + "_b"), count);
    };
    const at::Tensor q = model->sizes.own.integer("q_lora_rank") == 0
                             ? heads(linear(x, "attention.wq"), count)
                             : widen(linear(x, "attention.wq_a"), "q");
    const at::Tensor latent = linear(x, "attention.wkv_a");
    const at::Tensor kv = widen(latent.slice(2, 0, rank), "kv");
    const at::Tensor shared = rotate(heads(latent.slice(2, rank), 1), *model, layer);
    const double stretch = std::log(model->sizes.rope_scaling);
    const double gain = std::pow(1 + (0.1 * model->sizes.own.real("rope_mscale") * stretch), 2);
    return {at::cat({q.slice(3, 0, plain), rotate(q.slice(3, plain), *model, layer)}, 3).mul(gain),
            at::cat({kv.slice(3, 0, plain), shared.repeat({1, count, 1, 1})}, 3),
            kv.slice(3, plain)};
  }

  [[nodiscard]] at::Tensor softmax_over_keys(const at::Tensor& scores) const {
    if (!model->sizes.attention_sinks) return scores.softmax(3);
    const at::Tensor sinks =
        get("attention.core.sinks").view({-1, 1, 1}).expand_as(scores.slice(3, 0, 1));
    return at::cat({sinks, scores}, 3).softmax(3).slice(3, 1);
  }

  [[nodiscard]] at::Tensor attend(const at::Tensor& x, const at::Tensor& tokens) const {
    const std::vector<at::Tensor> qkv =
        has("attention.wkv_a.weight") ? latent_qkv(x) : grouped_qkv(x);
    const double scale = model->sizes.attention_scale;
    const at::Tensor scores =
        qkv[0].matmul(qkv[1].mT()).mul(scale > 0 ? scale : 1 / std::sqrt(qkv[0].size(3)));
    const at::Tensor shares =
        softmax_over_keys(scores.masked_fill(hidden_keys(tokens, *model, layer), -INFINITY));
    at::Tensor mixed = shares.matmul(qkv[2]).transpose(1, 2).flatten(2);
    if (model->sizes.attention_gate) mixed = mixed.mul(linear(x, "attention.wg").sigmoid());
    return linear(mixed, "attention.wo");
  }

  [[nodiscard]] at::Tensor delta_net(const at::Tensor& x, const at::Tensor& tokens) const {
    const at::Tensor starts = tokens.new_zeros(tokens.sizes(), at::kBool);
    if (const auto end = model->keys.eos_id; end && model->keys.document_mask)
      starts.slice(1, 1).copy_(tokens.slice(1, 0, -1).eq(*end));
    const auto project = [&](const char* name) {
      return linear(x, std::string("delta_net.w") + name);
    };
    const auto of_core = [&](const char* name) {
      return get(std::string("delta_net.core.") + name);
    };
    const at::Tensor q = project("q");
    const at::Tensor joined = at::cat({q, project("k"), project("v")}, 2);
    const at::Tensor taps = of_core("conv.weight").squeeze(1).t();
    const std::vector<at::Tensor> qkv =
        plain_causal_conv(joined, x.new_zeros({x.size(0), taps.size(0) - 1, taps.size(1)}), taps,
                          starts)
            .tensor_split({q.size(2), 2 * q.size(2)}, 2);
    const int64_t key_dim = model->sizes.own.integer("linear_key_head_dim");
    const at::Tensor gain = of_core("norm.weight");
    const at::Tensor steps = project("a").add(of_core("dt_bias")).exp().log1p();
    const PlainDeltaTokens split{.q = qkv[0].unflatten(2, {-1, key_dim}),
                                 .k = qkv[1].unflatten(2, {-1, key_dim}),
                                 .v = qkv[2].unflatten(2, {-1, gain.size(0)}),
                                 .log_decay = steps.mul(of_core("a_log").exp()).neg(),
                                 .beta = project("b").sigmoid(),
                                 .starts = starts};
    at::Tensor state = x.new_zeros({x.size(0), split.v.size(2), key_dim, gain.size(0)});
    const at::Tensor mixed = plain_delta_rule(split, state);
    return linear(
        plain_gated_norm(mixed, project("z").view(mixed.sizes()), gain, model->sizes.norm_eps)
            .flatten(2),
        "delta_net.wo");
  }

  /// Returns the stream after a sublayer, whose norms begin with `name`.
  template <class Sublayer>
  [[nodiscard]] at::Tensor through(const at::Tensor& x, const std::string& name,
                                   const Sublayer& sublayer) const {
    const std::string& position = model->sizes.norm_position;
    at::Tensor branch = sublayer(position == "after" ? x : norm(x, name + "_norm"));
    if (position != "before") branch = norm(branch, name + "_post_norm");
    return x.add(branch, model->sizes.residual_scale);
  }

  [[nodiscard]] at::Tensor gated(const at::Tensor& gate, const at::Tensor& up) const {
    if (model->sizes.activation == "swiglu") return gate.mul(gate.sigmoid()).mul(up);
    if (model->sizes.activation == "geglu") return at::gelu(gate, "tanh").mul(up);
    const double limit = model->sizes.swiglu_limit;
    const at::Tensor capped = gate.clamp_max(limit);
    return capped.mul(capped.mul(model->sizes.swiglu_alpha).sigmoid())
        .mul(up.clamp(-limit, limit).add(1));
  }

  [[nodiscard]] at::Tensor swiglu(const at::Tensor& x, const std::string& name) const {
    return linear(gated(linear(x, name + ".w1"), linear(x, name + ".w3")), name + ".w2");
  }

  /// `x` is [batch, 1 or experts, seq, width].
  [[nodiscard]] at::Tensor by_each_expert(const at::Tensor& x, const std::string& matrix) const {
    const std::string name = "moe.experts." + matrix;
    const at::Tensor product = x.matmul(get(name).mT());
    return model->sizes.mlp_bias ? product.add(get(name + ".bias").unsqueeze(1)) : product;
  }

  /// 1 for the `count` largest of the last dimension, and 0 for the others.
  static at::Tensor is_among_best(const at::Tensor& values, int64_t count) {
    return values.unsqueeze(-1).lt(values.unsqueeze(-2)).sum(-1).lt(count).to(at::kDouble);
  }

  /// Every expert takes every token, and those that were not chosen get a weight of 0.
  [[nodiscard]] at::Tensor mixture(const at::Tensor& x, RouterResults& routed) const {
    const at::Tensor logits = linear(x, "moe.router.gate");
    const at::Tensor scores =
        model->sizes.score_func == "sigmoid" ? logits.sigmoid() : logits.softmax(2);
    const at::Tensor groups = scores.detach()
                                  .add(get("moe.expert_bias"))
                                  .unflatten(2, {model->sizes.num_expert_groups, -1});
    const at::Tensor merits = groups.mul(is_among_best(groups, 2)).sum(3);
    const at::Tensor is_open = is_among_best(merits, model->sizes.num_limited_groups);
    const int64_t top_k = model->sizes.top_k;
    const at::Tensor chosen =
        is_among_best(groups.add(is_open.unsqueeze(3), 100).flatten(2), top_k);
    routed.counts[full("moe.expert_bias")] = chosen.sum({0, 1});
    const at::Tensor mean_scores = scores.div(scores.sum(2, true)).mean(1);
    routed.balance_losses.push_back(
        chosen.mean(1).div(top_k).mul(mean_scores).sum(1).mean().mul(scores.size(2)));

    at::Tensor shares = scores.mul(chosen);
    if (model->sizes.route_norm) shares = shares.div(shares.sum(2, true));
    const at::Tensor each = x.unsqueeze(1);  // against [experts, ...]
    const at::Tensor outputs =
        by_each_expert(gated(by_each_expert(each, "w1"), by_each_expert(each, "w3")), "w2");
    const at::Tensor sum =
        outputs.mul(shares.mT().unsqueeze(3)).sum(1).mul(model->sizes.route_scale);
    if (model->sizes.num_shared_experts == 0) return sum;
    const at::Tensor shared = swiglu(x, "moe.shared_experts");
    return sum.add(model->sizes.shared_expert_gate
                       ? shared.mul(linear(x, "moe.shared_gate").sigmoid())
                       : shared);
  }

  const Model* model;
  const parallel::FullStateDict* weights;
  int64_t layer;
};

at::Tensor logits_and_routing(const Model& model, const parallel::FullStateDict& weights,
                              const at::Tensor& tokens, RouterResults& routed) {
  const at::Tensor embedding = weights.at("tok_embeddings.weight").to(at::kDouble);
  at::Tensor x = embedding.index_select(0, tokens.flatten()).unflatten(0, tokens.sizes());
  x = x.mul(model.sizes.embedding_scale);
  for (int64_t layer = 0; layer < model.sizes.n_layers; ++layer) {
    const PlainBlock block{.model = &model, .weights = &weights, .layer = layer};
    x = block.through(x, "attention", [&](const at::Tensor& h) {
      return block.has("delta_net.wo.weight") ? block.delta_net(h, tokens)
                                              : block.attend(h, tokens);
    });
    x = block.through(x, "ffn", [&](const at::Tensor& h) {
      return block.has("moe.experts.w1") ? block.mixture(h, routed)
                                         : block.swiglu(h, "feed_forward");
    });
  }
  const at::Tensor head = model.sizes.tie_embeddings ? embedding : weights.at("output.weight");
  const at::Tensor logits = normalize(x, weights.at("norm.weight"), model.sizes.norm_eps, model)
                                .matmul(head.to(at::kDouble).t())
                                .div(model.sizes.logit_divisor);
  const double cap = model.sizes.logit_soft_cap;
  return cap > 0 ? logits.div(cap).tanh().mul(cap) : logits;
}

}  // namespace

at::Tensor plain_logits(const Model& model, const parallel::FullStateDict& weights,
                        const at::Tensor& tokens) {
  RouterResults unused;
  return logits_and_routing(model, weights, tokens, unused);
}

PlainResult plain_step(const Model& model, parallel::FullStateDict weights,
                       const at::Tensor& samples, double z_weight, double balance_weight) {
  for (auto& [name, weight] : weights)
    weight = weight.to(at::kDouble).requires_grad_(!name.ends_with("expert_bias"));
  RouterResults routed;
  const at::Tensor logits = logits_and_routing(model, weights, samples.slice(1, 0, -1), routed);
  const at::Tensor loss =
      logits.log_softmax(2).gather(2, samples.slice(1, 1).unsqueeze(2)).mean().neg();
  const at::Tensor z_loss = logits.logsumexp(2).square().mean();
  PlainResult result{.loss = loss.item<double>(),
                     .grad_norm = 0,
                     .z_loss = z_loss.item<double>(),
                     .expert_counts = routed.counts};
  at::Tensor total = loss.add(z_loss, z_weight);
  for (const at::Tensor& term : routed.balance_losses) {
    total = total.add(term, balance_weight);
    result.balance_loss += term.item<double>() / static_cast<double>(routed.balance_losses.size());
  }
  total.backward();
  for (const auto& [name, weight] : weights) {
    if (!weight.requires_grad()) continue;
    result.gradients[name] = weight.grad();
    result.grad_norm = std::hypot(result.grad_norm, weight.grad().norm().item<double>());
  }
  return result;
}

}  // namespace meshtrain::test
