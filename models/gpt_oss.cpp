// gpt-oss (OpenAI 2025): a Llama with attention sinks, a short window in every other layer, and
// experts that have biases and a clamped SwiGLU.

#include "models/families.h"
#include "models/hf_fields.h"

namespace meshtrain::models::gpt_oss {
namespace {

constexpr const char* kHfDefaults = R"({
  "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
  "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "rms_norm_eps": 1e-5,
  "max_position_embeddings": 131072, "attention_bias": true, "sliding_window": 128,
  "layer_types": null, "sliding_window_pattern": 2, "num_local_experts": 128,
  "num_experts_per_tok": 4, "swiglu_limit": 7.0, "swiglu_alpha": 1.702, "rope_theta": 1.5e5,
  "rope_parameters": {"rope_type": "yarn", "factor": 32.0, "truncate": false,
                      "original_max_position_embeddings": 4096}})";

ModelSizes default_sizes() {
  return {.rope_theta = 150000,
          .attention_bias = true,
          .mlp_bias = true,
          .sliding_window = 128,
          .window_pattern = "SF",
          .num_experts = 8,
          .route_norm = true,
          .router_bias = true,
          .attention_sinks = true,
          .activation = "clamped_swiglu"};
}

std::vector<Flavor> flavors() {
  ModelSizes base = default_sizes();
  base.head_dim = 64;
  base.top_k = 4;
  base.rope_type = "yarn";
  base.rope_scaling = 32;
  base.rope_original_context = 4096;
  base.rope_smooth_ramp = true;
  base.vocab_size = 2048;
  const ModelSizes debug = base.with_shape(256, 4, 8, 2, 256);
  base.vocab_size = 201088;
  ModelSizes small = base.with_shape(2880, 24, 64, 8, 2880);
  small.num_experts = 32;
  ModelSizes large = base.with_shape(2880, 36, 64, 8, 2880);
  large.num_experts = 128;
  return {{"debugmodel", debug}, {"20B", small}, {"120B", large}};
}

/// The experts are stacked as [experts, inputs, outputs], and the gate's outputs alternate with
/// those of the up projection.
std::vector<HfName> hf_names() {
  const HfRule gate = hf::interleaved(0, /*dim=*/1);
  const HfRule up = hf::interleaved(1, /*dim=*/1);
  return {{"attention.core.sinks", "self_attn.sinks"},
          {"moe.router.gate.weight", "mlp.router.weight"},
          {"moe.router.gate.bias", "mlp.router.bias"},
          {"moe.experts.w1", "mlp.experts.gate_up_proj", {gate, hf::transposed()}},
          {"moe.experts.w3", "mlp.experts.gate_up_proj", {up, hf::transposed()}},
          {"moe.experts.w2", "mlp.experts.down_proj", {hf::transposed()}},
          {"moe.experts.w1.bias", "mlp.experts.gate_up_proj_bias", {gate}},
          {"moe.experts.w3.bias", "mlp.experts.gate_up_proj_bias", {up}},
          {"moe.experts.w2.bias", "mlp.experts.down_proj_bias"}};
}

/// Where a file names no RoPE, `transformers` takes YaRN.
void write_config(const ModelSizes& sizes, io::Json& config) {
  if (sizes.rope_type.empty()) config["rope_scaling"] = {{"rope_type", "default"}};
}

}  // namespace

Family family() {
  Family oss = llama3::family();
  oss.name = "gpt_oss";
  oss.flavors = flavors();
  oss.default_sizes = default_sizes();
  oss.hf_classes = {{.model_type = "gpt_oss",
                     .architecture = "GptOssForCausalLM",
                     .defaults = kHfDefaults,
                     .write = write_config,
                     .implied = {{"mlp_bias", true}, {"router_bias", true}}}};
  for (const HfName& name : hf_names()) oss.hf_names.push_back(name);
  return oss;
}

}  // namespace meshtrain::models::gpt_oss
