#pragma once

#include <cstdint>
#include <string>

#include "io/settings.h"

namespace meshtrain::models {

/// The `[model]` keys of the same names, resolved.
struct ModelSizes {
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
  io::Settings own;  ///< the values of the family's own keys
  bool attention_bias = false;
  bool mlp_bias = false;
  // Below, 0 or an empty string is unset.
  std::string rope_type;
  int64_t rope_original_context = 0;
  double rope_slow_turns = 0;
  double rope_fast_turns = 0;
  double rope_attention_factor = 0;
  bool rope_smooth_ramp = false;
  int64_t sliding_window = 0;
  std::string window_pattern;
  // A mixture of experts. Without experts, the others are unset.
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
  // Multi-head latent attention. There `head_dim` is the sum of the two widths of a query.
  int64_t q_lora_rank = 0;
  int64_t kv_lora_rank = 0;
  int64_t qk_nope_head_dim = 0;
  int64_t qk_rope_head_dim = 0;
  int64_t v_head_dim = 0;
  double rope_mscale = 0;

  /// Whether that layer's feed-forward is a mixture of experts.
  [[nodiscard]] bool is_sparse(int64_t layer) const {
    return num_experts > 0 && layer >= n_dense_layers &&
           (moe_pattern.empty() || moe_pattern[layer % moe_pattern.size()] == 'M');
  }
  [[nodiscard]] int64_t sparse_layers() const;
  [[nodiscard]] bool has_latent_attention() const { return kv_lora_rank > 0; }

  /// The sliding window of one layer, or 0 if it has none.
  [[nodiscard]] int64_t window_of(int64_t layer) const {
    const bool is_full =
        !window_pattern.empty() && window_pattern[layer % window_pattern.size()] == 'F';
    return is_full ? 0 : sliding_window;
  }
  /// Gives the unset details of RoPE scaling the defaults of its type, and unsets those that the
  /// type does not use. So two models that compute the same have equal sizes.
  void settle_rope();
  /// The same for the experts.
  void settle_experts();

  bool operator==(const ModelSizes&) const = default;
};

}  // namespace meshtrain::models

// Each calls `SIZE(name)` for some fields.
// clang-format off

/// Those that decide which tensors there are, and their shapes.
#define MESHTRAIN_MODEL_SHAPES(SIZE) \
  SIZE(dim) SIZE(n_layers) SIZE(n_heads) SIZE(n_kv_heads) SIZE(head_dim) SIZE(ffn_hidden_dim) \
  SIZE(vocab_size) SIZE(tie_embeddings) SIZE(attention_bias) SIZE(mlp_bias) \
  SIZE(num_experts) SIZE(moe_inter_dim) SIZE(num_shared_experts) SIZE(n_dense_layers) SIZE(moe_pattern) \
  SIZE(q_lora_rank) SIZE(kv_lora_rank) SIZE(qk_nope_head_dim) SIZE(qk_rope_head_dim) SIZE(v_head_dim)

/// Those that change only what is computed from the tensors.
#define MESHTRAIN_MODEL_SETTINGS(SIZE) \
  SIZE(rope_theta) SIZE(rope_scaling) SIZE(norm_eps) SIZE(rope_type) SIZE(rope_original_context) \
  SIZE(rope_slow_turns) SIZE(rope_fast_turns) SIZE(rope_attention_factor) SIZE(rope_smooth_ramp) \
  SIZE(sliding_window) SIZE(window_pattern) SIZE(rope_mscale) SIZE(top_k) SIZE(score_func) \
  SIZE(route_norm) SIZE(route_scale) SIZE(num_expert_groups) SIZE(num_limited_groups)

/// Of both kinds, those that only a model with experts has, and only one with latent attention.
#define MESHTRAIN_EXPERT_SIZES(SIZE) \
  SIZE(top_k) SIZE(moe_inter_dim) SIZE(num_shared_experts) SIZE(n_dense_layers) SIZE(moe_pattern) \
  SIZE(score_func) SIZE(route_norm) SIZE(route_scale) SIZE(num_expert_groups) SIZE(num_limited_groups)
#define MESHTRAIN_LATENT_SIZES(SIZE) \
  SIZE(q_lora_rank) SIZE(kv_lora_rank) SIZE(qk_nope_head_dim) SIZE(qk_rope_head_dim) SIZE(v_head_dim) \
  SIZE(rope_mscale)
/// All but `own`.
#define MESHTRAIN_MODEL_SIZES(SIZE) MESHTRAIN_MODEL_SHAPES(SIZE) MESHTRAIN_MODEL_SETTINGS(SIZE)
// clang-format on
