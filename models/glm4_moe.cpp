// GLM-4.5 (GLM-4.5 Team 2025): a Llama with DeepSeek-V3's experts, whose RoPE rotates half of each
// head.

#include "models/decoder.h"
#include "models/families.h"
#include "models/hf_config.h"
#include "models/hf_fields.h"

namespace meshtrain::models::glm4_moe {
namespace {

constexpr const char* kHfDefaults = R"({
  "vocab_size": 151552, "hidden_size": 4096, "intermediate_size": 10944, "num_hidden_layers": 46,
  "num_attention_heads": 96, "num_key_value_heads": 8, "max_position_embeddings": 131072,
  "rms_norm_eps": 1e-5, "attention_bias": false, "partial_rotary_factor": 0.5,
  "n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408,
  "n_shared_experts": 1, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1,
  "norm_topk_prob": true, "routed_scaling_factor": 1.0, "scoring_func": "sigmoid",
  "num_nextn_predict_layers": 1})";

common::BlockSettings without_biases(common::BlockSettings settings) {
  settings.sizes.attention_bias = false;
  return settings;
}

/// Its `attention_bias` leaves out the output's projection.
class Attention final : public common::Attention {
 public:
  Attention(nn::Module& parent, const common::BlockSettings& settings)
      : common::Attention(parent, without_biases(settings)) {
    if (settings.sizes.attention_bias) add_qkv_biases();
  }
};

ModelSizes with_experts(ModelSizes sizes, int64_t experts, int64_t top_k, int64_t hidden) {
  sizes.num_experts = experts;
  sizes.top_k = top_k;
  sizes.moe_inter_dim = hidden;
  return sizes;
}

std::vector<Flavor> flavors(ModelSizes base) {
  base.rope_theta = 1e6;
  base.attention_bias = true;
  base.n_dense_layers = 1;
  base.vocab_size = 2048;
  const ModelSizes debug = with_experts(base.with_shape(256, 6, 8, 2, 768), 8, 2, 128);
  base.vocab_size = 151552;
  base.head_dim = 128;
  ModelSizes large = with_experts(base.with_shape(5120, 92, 96, 8, 12288), 160, 8, 1536);
  large.n_dense_layers = 3;
  large.route_scale = 2.5;
  large.qk_norm = "head";
  return {{"debugmodel", debug},
          {"106B-A12B", with_experts(base.with_shape(4096, 46, 96, 8, 10944), 128, 8, 1408)},
          {"355B-A32B", large}};
}

void read_config(const HfFields& config, HfModel& model) {
  if (config.get<bool>("use_qk_norm", false)) model.sizes.qk_norm = "head";
}

void write_config(const ModelSizes& sizes, io::Json& config) {
  config["use_qk_norm"] = sizes.qk_norm == "head";
  config["num_nextn_predict_layers"] = 0;
}

}  // namespace

Family family() {
  Family glm = llama3::family();
  glm.name = "glm4_moe";
  glm.default_sizes = {.num_experts = 8,
                       .num_shared_experts = 1,
                       .score_func = "sigmoid",
                       .route_norm = true,
                       .rope_fraction = 0.5};
  glm.flavors = flavors(glm.default_sizes);
  glm.build = common::decoder_with<Attention>;
  glm.balancing = {.loss = 1e-4, .bias_rate = 1e-3};
  glm.hf_classes = {{"glm4_moe", "Glm4MoeForCausalLM", kHfDefaults, read_config, write_config}};
  for (const HfName& name : deepseek_v3::family().hf_names) {
    if (name.ours.starts_with("moe.")) glm.hf_names.push_back(name);
  }
  return glm;
}

}  // namespace meshtrain::models::glm4_moe
