#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "io/keys.h"

namespace meshtrain::models {

/// Marks a key that decides which tensors a model has, or their shapes. `hf_name` is the key's name
/// in config.json, if that holds the same value.
io::Key shape(io::Key rule, std::string hf_name = "");
/// Gives `hf_name` to a key that changes only what is computed from the tensors.
io::Key setting(io::Key rule, std::string hf_name);
/// Returns the rule of a number above 0 and at most 1.
io::Key fraction();
/// Adds a key for a list of positive numbers.
void bind_factors(io::Keys& keys, std::string name, std::vector<double>& field, std::string help);

/// The keys of `[model]` that describe an architecture. A new one needs only its line in `declare`
/// and its field. Flags, the saved config, checks against stored weights and config.json follow.
struct ModelSizes {
  void declare(io::Keys& keys) {
    keys.bind("dim", dim, shape(io::count(), "hidden_size"), "The width of the residual stream");
    keys.bind("n_layers", n_layers, shape(io::count(), "num_hidden_layers"),
              "The number of blocks");
    keys.bind("n_heads", n_heads, shape(io::count(), "num_attention_heads"),
              "The number of query heads");
    keys.bind("n_kv_heads", n_kv_heads, shape(io::count(), "num_key_value_heads"),
              "The number of key-value heads; by default n_heads");
    keys.bind("head_dim", head_dim, shape(io::count(), "head_dim"),
              "The width of a head; by default dim / n_heads");
    keys.bind("ffn_hidden_dim", ffn_hidden_dim, shape(io::count(), "intermediate_size"),
              "The feed-forward width; by default 8/3 of dim, rounded up to a multiple of 256");
    keys.bind("vocab_size", vocab_size, shape(io::count(), "vocab_size"),
              "By default the tokenizer's. One larger than that of imported weights grows their "
              "embedding");
    keys.bind("rope_theta", rope_theta, io::positive(), "The base of RoPE; by default 10000");
    keys.bind("rope_scaling", rope_scaling, io::at_least(0),
              "How many times longer RoPE scaling makes the context; 0 or 1 is off, which is the "
              "default");
    keys.bind("norm_eps", norm_eps, setting(io::positive(), "rms_norm_eps"),
              "RMSNorm's epsilon; by default 1e-5");
    keys.bind("tie_embeddings", tie_embeddings, shape(io::any(), "tie_word_embeddings"),
              "The head uses the embedding's weights; by default false");
    keys.bind("rope_type", rope_type, io::one_of({"llama3", "linear", "yarn", "longrope"}),
              "The kind of RoPE scaling; by default llama3");
    keys.bind("rope_original_context", rope_original_context, io::count(),
              "The context before scaling; by default 8192 for llama3, and that of the starting "
              "weights for yarn and longrope");
    keys.bind("rope_slow_turns", rope_slow_turns, io::positive(),
              "Frequencies with fewer turns in that context are scaled fully (low_freq_factor, "
              "beta_slow); by default 1");
    keys.bind("rope_fast_turns", rope_fast_turns, io::positive(),
              "Frequencies with more turns are not scaled (high_freq_factor, beta_fast); by "
              "default 4 for llama3 and 32 for yarn");
    keys.bind("rope_attention_factor", rope_attention_factor, io::positive(),
              "The factor on queries and keys of yarn, by default 1 + 0.1 ln(rope_scaling), or of "
              "longrope, by default sqrt(1 + ln(rope_scaling) / ln(rope_original_context))");
    keys.bind("rope_smooth_ramp", rope_smooth_ramp, io::any(),
              "Do not round the ends of YaRN's ramp (truncate = false)");
    keys.bind(
        "sliding_window", sliding_window, io::between(0, 1 << 30),
        "The positions that a token attends to, its own included; 0 is all, which is the default");
    keys.bind("window_pattern", window_pattern, io::any(),
              "S for a layer with the sliding window and F for a full one, repeated over the "
              "layers; by default all have it");
    keys.bind("attention_bias", attention_bias, shape(io::any(), "attention_bias"),
              "The four projections of attention have biases, or in glm4_moe the first three; by "
              "default the family's");
    keys.bind("mlp_bias", mlp_bias, shape(io::any(), "mlp_bias"),
              "The three projections of each feed-forward and expert have biases; by default the "
              "family's");
    keys.bind("swiglu_limit", swiglu_limit, setting(io::positive(), "swiglu_limit"),
              "Where clamped_swiglu clamps its two inputs; by default 7");
    keys.bind("swiglu_alpha", swiglu_alpha, setting(io::positive(), "swiglu_alpha"),
              "The factor inside the sigmoid of clamped_swiglu; by default 1.702");
    keys.bind("num_experts", num_experts, shape(io::between(0, 1 << 16)),
              "The routed experts of a sparse layer; 0 is a dense model. By default 8 for a "
              "family that always has experts, and else 0");
    declare_experts(keys);
    declare_options(keys);
  }

  /// Declares the options of the decoder, in which families differ. A family gives its own in
  /// `Family::default_sizes`.
  void declare_options(io::Keys& keys) {
    keys.bind("norm_position", norm_position, shape(io::one_of({"before", "after", "around"})),
              "Whether attention and the feed-forward have a norm before them, on their result, or "
              "both; by default the family's");
    keys.bind("zero_centered_norms", zero_centered_norms, io::any(),
              "A norm multiplies by 1 + w, and its weight w starts at 0; by default the family's");
    keys.bind("qk_norm", qk_norm, shape(io::one_of({"none", "head", "projection"})),
              "An RMSNorm on queries and keys, of each head or of all together; by default the "
              "family's");
    keys.bind("attention_gate", attention_gate, shape(io::any()),
              "The sigmoid of a further projection multiplies attention's result; by default the "
              "family's");
    keys.bind("attention_sinks", attention_sinks, shape(io::any()),
              "Each head has a learned logit that joins its softmax; by default the family's");
    keys.bind(
        "activation", activation, io::one_of({"swiglu", "geglu", "clamped_swiglu"}),
        "The gated activation of each feed-forward and expert; by default the family's. geglu has "
        "GELU's tanh approximation");
    keys.bind("rope_fraction", rope_fraction, setting(fraction(), "partial_rotary_factor"),
              "The share of a head that RoPE rotates; by default 1");
    keys.bind("rope_pattern", rope_pattern, io::any(),
              "R for a layer with RoPE and N for one without, repeated over the layers; by default "
              "the family's");
    keys.bind("window_rope_theta", window_rope_theta, io::at_least(0),
              "The base of RoPE in layers with the sliding window; 0 is rope_theta");
    keys.bind("window_rope_scaling", window_rope_scaling, io::at_least(0),
              "RoPE's scaling in layers with the sliding window; 1 is off, and 0 is rope_scaling");
    bind_factors(keys, "rope_short_factors", rope_short_factors,
                 "What longrope divides each frequency by, in a sample of up to "
                 "rope_original_context tokens");
    bind_factors(keys, "rope_long_factors", rope_long_factors,
                 "What longrope divides each frequency by, in a longer sample");
    keys.bind("embedding_scale", embedding_scale, setting(io::positive(), "embedding_multiplier"),
              "The factor on the embeddings; by default sqrt(dim) for gemma3_text, and else 1");
    keys.bind("attention_scale", attention_scale, setting(io::at_least(0), "attention_multiplier"),
              "The factor on attention's scores; 0 is 1 / sqrt(head_dim), which is the default");
    keys.bind("residual_scale", residual_scale, setting(io::positive(), "residual_multiplier"),
              "The factor on what attention and the feed-forward add to the stream; by default 1");
    keys.bind("logit_divisor", logit_divisor, setting(io::positive(), "logits_scaling"),
              "What the logits are divided by; by default 1");
    keys.bind("logit_soft_cap", logit_soft_cap, setting(io::at_least(0), "final_logit_softcapping"),
              "Makes each logit cap * tanh(logit / cap); 0 is no cap, which is the default");
  }

  /// Declares the keys that only a model with experts has.
  void declare_experts(io::Keys& keys) {
    keys.bind("top_k", top_k, setting(io::count(), "num_experts_per_tok"),
              "The experts that a token goes to; by default 2");
    keys.bind("moe_inter_dim", moe_inter_dim,
              shape(io::between(1, 1 << 22), "moe_intermediate_size"),
              "An expert's feed-forward width; by default ffn_hidden_dim");
    keys.bind("num_shared_experts", num_shared_experts,
              shape(io::between(0, 1 << 8), "n_shared_experts"),
              "Further experts that take every token; by default the family's");
    keys.bind("n_dense_layers", n_dense_layers,
              shape(io::between(0, 1 << 30), "first_k_dense_replace"),
              "The first layers, which have no experts; by default 0");
    keys.bind("moe_pattern", moe_pattern, shape(io::any()),
              "M for a layer with experts and D for a dense one, repeated over the layers; by "
              "default all have them");
    keys.bind("score_func", score_func, io::one_of({"softmax", "sigmoid"}),
              "The router's scores; by default the family's");
    keys.bind("route_norm", route_norm, setting(io::any(), "norm_topk_prob"),
              "Normalise the scores of a token's experts to a sum of 1; by default true, unless "
              "top_k is 1 or the flavor says otherwise");
    keys.bind("route_scale", route_scale, setting(io::positive(), "routed_scaling_factor"),
              "The factor on the routed experts' sum; by default the family's");
    keys.bind("num_expert_groups", num_expert_groups, setting(io::count(), "n_group"),
              "The groups of group-limited routing; by default 1");
    keys.bind("num_limited_groups", num_limited_groups, setting(io::count(), "topk_group"),
              "The groups that a token's experts may come from; by default all");
    keys.bind("router_bias", router_bias, shape(io::any()),
              "The router's logits have a learned bias; by default the family's");
    keys.bind("shared_inter_dim", shared_inter_dim,
              shape(io::between(1, 1 << 22), "shared_expert_intermediate_size"),
              "The feed-forward width of the shared experts together; by default "
              "num_shared_experts * moe_inter_dim");
    keys.bind("shared_expert_gate", shared_expert_gate, shape(io::any()),
              "A learned sigmoid gate scales the shared experts' result for each token; by default "
              "false");
  }

  /// Returns these sizes with another shape, for a flavor. Unless `head_dim` is set, the heads
  /// divide the width.
  [[nodiscard]] ModelSizes with_shape(int64_t width, int64_t layers, int64_t heads,
                                      int64_t kv_heads, int64_t ffn) const;

  /// Returns a copy of each key that all families have, with its value.
  [[nodiscard]] io::Keys shared_keys() const;
  /// Returns a copy of every key with its value, those of the family last. A key of the family
  /// hides a shared one of its name.
  [[nodiscard]] io::Keys keys() const;
  /// Sets the key that `keys` has by that name to a value of its type, without checking the range.
  void set(const std::string& name, const io::Value& value);

  /// Returns whether that layer's feed-forward is a mixture of experts.
  [[nodiscard]] bool is_sparse(int64_t layer) const {
    return num_experts > 0 && layer >= n_dense_layers &&
           (moe_pattern.empty() || moe_pattern[layer % moe_pattern.size()] == 'M');
  }
  [[nodiscard]] int64_t sparse_layers() const;
  /// Returns the sliding window of one layer, or 0 if it has none.
  [[nodiscard]] int64_t window_of(int64_t layer) const {
    const bool is_full =
        !window_pattern.empty() && window_pattern[layer % window_pattern.size()] == 'F';
    return is_full ? 0 : sliding_window;
  }

  /// Returns whether that layer rotates its queries and keys.
  [[nodiscard]] bool has_rope(int64_t layer) const {
    return rope_pattern.empty() || rope_pattern[layer % rope_pattern.size()] == 'R';
  }
  /// Returns how many values of a head RoPE rotates. They are its first.
  [[nodiscard]] int64_t rotated_dim() const {
    return static_cast<int64_t>(static_cast<double>(head_dim) * rope_fraction);
  }
  /// Returns these sizes with the RoPE of the layers that have the sliding window.
  [[nodiscard]] ModelSizes with_window_rope() const;
  /// Returns these sizes with one spelling for each option and pattern, to compare two models.
  [[nodiscard]] ModelSizes spelled_out() const;
  /// Takes from `defaults` each option that has the value of a plain Llama here.
  void inherit_options(const ModelSizes& defaults);

  /// Gives the unset details of RoPE scaling the defaults of its type, and unsets those that the
  /// type does not use, so that two models that compute the same have equal sizes.
  void settle_rope();
  /// Gives the unset keys of experts their defaults, and unsets them all in a dense model.
  void settle_experts();
  /// Gives the unset keys of the clamped SwiGLU their defaults, and unsets them for any other.
  void settle_activation();

  bool operator==(const ModelSizes&) const = default;

  int64_t dim = 0;
  int64_t n_layers = 0;
  int64_t n_heads = 0;
  int64_t n_kv_heads = 0;
  int64_t head_dim = 0;
  int64_t ffn_hidden_dim = 0;
  int64_t vocab_size = 0;
  double rope_theta = 10000;
  double rope_scaling = 1;
  double norm_eps = 1e-5;
  bool tie_embeddings = false;
  io::Keys own;  ///< The keys that the family declares, with their values.
  bool attention_bias = false;
  bool mlp_bias = false;
  // In the fields below, 0 or an empty string stands for a key that is unset.
  std::string rope_type;
  int64_t rope_original_context = 0;
  double rope_slow_turns = 0;
  double rope_fast_turns = 0;
  double rope_attention_factor = 0;
  bool rope_smooth_ramp = false;
  int64_t sliding_window = 0;
  std::string window_pattern;
  int64_t num_experts = 0;
  int64_t top_k = 0;
  int64_t moe_inter_dim = 0;
  int64_t num_shared_experts = 0;
  int64_t n_dense_layers = 0;
  std::string moe_pattern;
  std::string score_func;
  bool route_norm = false;
  double route_scale = 0;
  int64_t num_expert_groups = 0;
  int64_t num_limited_groups = 0;
  bool router_bias = false;
  int64_t shared_inter_dim = 0;
  bool shared_expert_gate = false;
  double swiglu_limit = 0;
  double swiglu_alpha = 0;
  // The options.
  std::string norm_position = "before";
  bool zero_centered_norms = false;
  std::string qk_norm = "none";
  bool attention_gate = false;
  bool attention_sinks = false;
  std::string activation = "swiglu";
  double rope_fraction = 1;
  std::string rope_pattern;
  double window_rope_theta = 0;
  double window_rope_scaling = 0;
  std::vector<double> rope_short_factors;
  std::vector<double> rope_long_factors;
  double embedding_scale = 1;
  double attention_scale = 0;
  double residual_scale = 1;
  double logit_divisor = 1;
  double logit_soft_cap = 0;
};

/// The most elements that one dimension of a weight may have.
constexpr int64_t kWidest = int64_t{1} << 22;
constexpr int64_t kMostLayers = 10000;
/// Refuses a width above `kWidest`. `what` names it in the error.
void check_width(const char* what, int64_t width);

/// Returns the declarations of the sizes that all families share. Their names have no "model.".
io::Keys size_keys();
/// Returns those of `size_keys` that only a model with experts has.
io::Keys expert_keys();
/// Returns those of `size_keys` that are options of the decoder.
io::Keys option_keys();
/// Returns whether a family may declare a key of its own by the name of this one of `size_keys`.
/// So a new option of the decoder or of its experts breaks no family that has used the name.
bool family_may_redeclare(const std::string& name);

}  // namespace meshtrain::models
