// Gemma 3 (Gemma Team 2025): a decoder with norms around its sublayers, GeGLU, and a sliding window
// with a RoPE of its own in five layers of six.

#include <algorithm>
#include <cmath>

#include "models/families.h"
#include "models/hf_config.h"
#include "models/hf_fields.h"

namespace meshtrain::models::gemma3_text {
namespace {

constexpr const char* kHfDefaults = R"({
  "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
  "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "eos_token_id": 1,
  "max_position_embeddings": 131072, "tie_word_embeddings": true, "attention_bias": false,
  "hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256, "sliding_window": 4096,
  "final_logit_softcapping": null, "layer_types": null, "sliding_window_pattern": 6,
  "rope_local_base_freq": 1e4, "rope_parameters": {
    "full_attention": {"rope_theta": 1e6}, "sliding_attention": {"rope_theta": 1e4}}})";

double root_of(int64_t width) { return std::sqrt(static_cast<double>(width)); }

ModelSizes default_sizes() {
  ModelSizes sizes = llama3::family().default_sizes;
  sizes.rope_theta = 1e6;
  sizes.norm_eps = 1e-6;
  sizes.tie_embeddings = true;
  sizes.sliding_window = 1024;
  sizes.window_pattern = "SSSSSF";
  sizes.activation = "geglu";
  sizes.norm_position = "around";
  sizes.zero_centered_norms = true;
  sizes.qk_norm = "head";
  sizes.window_rope_theta = 1e4;
  sizes.window_rope_scaling = 1;
  return sizes;
}

std::vector<Flavor> flavors() {
  const auto with = [](int64_t vocabulary, int64_t head_dim, int64_t window, double scaling) {
    ModelSizes sizes = default_sizes();
    sizes.vocab_size = vocabulary;
    sizes.head_dim = head_dim;
    sizes.sliding_window = window;
    sizes.rope_type = "linear";
    sizes.rope_scaling = scaling;
    sizes.settle_rope();
    return sizes;
  };
  std::vector<Flavor> all{{"debugmodel", with(2048, 32, 128, 1).with_shape(256, 6, 8, 2, 768)},
                          {"270M", with(262144, 256, 512, 1).with_shape(640, 18, 4, 1, 2048)},
                          {"1B", with(262144, 256, 512, 1).with_shape(1152, 26, 4, 1, 6912)},
                          {"4B", with(262208, 256, 1024, 8).with_shape(2560, 34, 8, 4, 10240)},
                          {"12B", with(262208, 256, 1024, 8).with_shape(3840, 48, 16, 8, 15360)},
                          {"27B", with(262208, 128, 1024, 8).with_shape(5376, 62, 32, 16, 21504)}};
  for (Flavor& flavor : all) flavor.sizes.embedding_scale = root_of(flavor.sizes.dim);
  ModelSizes& largest = all.back().sizes;
  largest.attention_scale = 1 / root_of(largest.dim / largest.n_heads);
  return all;
}

void derive_sizes(ModelSizes& sizes, const ModelSizes& base, const io::Values& given) {
  derive_heads(sizes, base, given);
  const bool follows_width = base.dim == 0 || base.embedding_scale == root_of(base.dim);
  if (follows_width && !given.contains("embedding_scale"))
    sizes.embedding_scale = root_of(sizes.dim);
}

void read_config(const HfFields& config, HfModel& model) {
  ModelSizes& sizes = model.sizes;
  config.expect("attn_logit_softcapping", nullptr);
  config.expect("use_bidirectional_attention", false);
  sizes.embedding_scale = root_of(sizes.dim);
  const auto scalar = config.get<double>("query_pre_attn_scalar");
  if (scalar != static_cast<double>(sizes.head_dim)) sizes.attention_scale = 1 / std::sqrt(scalar);
  if (model.is_multimodal && sizes.logit_soft_cap > 0) {
    model.warnings.emplace_back(
        "\"final_logit_softcapping\" is left out, as the multimodal class of `transformers` does");
    sizes.logit_soft_cap = 0;
  }
}

/// `query_pre_attn_scalar` must be a whole number. A scale that needs another does not read back.
void write_config(const ModelSizes& sizes, io::Json& config) {
  if (sizes.dim % sizes.n_heads != 0) {
    throw InputError("model.n_heads does not divide model.dim, which the gemma3_text of ",
                     "`transformers` needs, so the model cannot be exported");
  }
  const double scalar = sizes.attention_scale > 0 ? std::pow(sizes.attention_scale, -2)
                                                  : static_cast<double>(sizes.head_dim);
  config["query_pre_attn_scalar"] = std::llround(std::clamp(scalar, 1.0, 1e15));
  if (sizes.logit_soft_cap == 0) config["final_logit_softcapping"] = nullptr;
}

}  // namespace

Family family() {
  Family gemma = llama3::family();
  gemma.name = "gemma3_text";
  gemma.flavors = flavors();
  gemma.default_sizes = default_sizes();
  gemma.derive_sizes = derive_sizes;
  gemma.hf_classes = {
      {"gemma3_text", "Gemma3ForCausalLM", kHfDefaults, read_config, write_config, {"gemma3"}}};
  std::ranges::find(gemma.hf_names, "ffn_norm.weight", &HfName::ours)->theirs =
      "pre_feedforward_layernorm.weight";
  return gemma;
}

}  // namespace meshtrain::models::gemma3_text
