// Qwen3 (Yang et al. 2025): a Llama that normalises each head of its queries and keys, with or
// without experts.

#include "models/families.h"
#include "models/hf_config.h"
#include "models/hf_fields.h"

namespace meshtrain::models::qwen3 {
namespace {

ModelSizes with_experts(ModelSizes dense, int64_t experts, int64_t hidden) {
  dense.tie_embeddings = false;
  dense.num_experts = experts;
  dense.top_k = 8;
  dense.moe_inter_dim = hidden;
  dense.route_norm = true;
  return dense;
}

std::vector<Flavor> flavors() {
  const ModelSizes untied{
      .head_dim = 128, .vocab_size = 151936, .rope_theta = 1000000, .norm_eps = 1e-6};
  ModelSizes tied = untied;
  tied.tie_embeddings = true;
  ModelSizes debug = tied.with_shape(256, 8, 16, 8, 3072);
  debug.vocab_size = 2048;
  ModelSizes largest = with_experts(untied.with_shape(4096, 94, 64, 4, 12288), 128, 1536);
  largest.rope_theta = 5000000;
  return {{"debugmodel", debug},
          {"0.6B", tied.with_shape(1024, 28, 16, 8, 3072)},
          {"1.7B", tied.with_shape(2048, 28, 16, 8, 6144)},
          {"4B", tied.with_shape(2560, 36, 32, 8, 9728)},
          {"8B", untied.with_shape(4096, 36, 32, 8, 12288)},
          {"14B", untied.with_shape(5120, 40, 40, 8, 17408)},
          {"32B", untied.with_shape(5120, 64, 64, 8, 25600)},
          {"debugmodel_moe", with_experts(debug, 64, 768)},
          {"30B-A3B", with_experts(untied.with_shape(2048, 48, 32, 4, 6144), 128, 768)},
          {"235B-A22B", largest}};
}

constexpr const char* kHfDefaults = R"({
  "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
  "num_attention_heads": 32, "num_key_value_heads": 32, "max_position_embeddings": 32768,
  "attention_bias": false, "use_sliding_window": false, "sliding_window": 4096,
  "max_window_layers": 28})";

constexpr const char* kHfDefaultsWithExperts = R"({
  "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
  "num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 32768,
  "attention_bias": false, "use_sliding_window": false, "sliding_window": 4096, "num_experts": 128,
  "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": false,
  "decoder_sparse_step": 1})";

/// The heads of the dense class are 128 wide by default, whatever the model's width.
void read_head_dim(const HfFields& config, HfModel& model) {
  model.sizes.head_dim = config.get<int64_t>("head_dim", 128);
}

}  // namespace

Family family() {
  Family qwen = llama3::family();
  qwen.name = "qwen3";
  qwen.flavors = flavors();
  qwen.default_sizes.qk_norm = "head";
  qwen.hf_classes = {{"qwen3", "Qwen3ForCausalLM", kHfDefaults, read_head_dim},
                     {"qwen3_moe", "Qwen3MoeForCausalLM", kHfDefaultsWithExperts}};
  for (const HfName& name : hf_expert_names()) qwen.hf_names.push_back(name);
  return qwen;
}

}  // namespace meshtrain::models::qwen3
