#include "models/qwen3/family.h"

#include "models/llama3/family.h"
#include "models/qwen3/model.h"

namespace meshtrain::models::qwen3 {
namespace {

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

ModelSizes sizes(int64_t dim, int64_t layers, int64_t heads, int64_t ffn, bool tied) {
  return {.dim = dim,
          .n_layers = layers,
          .n_heads = heads,
          .n_kv_heads = 8,
          .head_dim = 128,
          .ffn_hidden_dim = ffn,
          .vocab_size = 151936,
          .rope_theta = 1000000,
          .norm_eps = 1e-6,
          .tie_embeddings = tied};
}

ModelSizes with_experts(ModelSizes dense, int64_t kv_heads, int64_t experts, int64_t hidden) {
  dense.n_kv_heads = kv_heads;
  dense.tie_embeddings = false;
  dense.num_experts = experts;
  dense.top_k = 8;
  dense.moe_inter_dim = hidden;
  dense.route_norm = true;
  return dense;
}

std::vector<Flavor> flavors() {
  ModelSizes debug = sizes(256, 8, 16, 3072, true);
  debug.vocab_size = 2048;
  ModelSizes largest = with_experts(sizes(4096, 94, 64, 12288, false), 4, 128, 1536);
  largest.rope_theta = 5000000;
  return {{"debugmodel", debug},
          {"0.6B", sizes(1024, 28, 16, 3072, true)},
          {"1.7B", sizes(2048, 28, 16, 6144, true)},
          {"4B", sizes(2560, 36, 32, 9728, true)},
          {"8B", sizes(4096, 36, 32, 12288, false)},
          {"14B", sizes(5120, 40, 40, 17408, false)},
          {"32B", sizes(5120, 64, 64, 25600, false)},
          {"debugmodel_moe", with_experts(debug, 8, 64, 768)},
          {"30B-A3B", with_experts(sizes(2048, 48, 32, 6144, false), 4, 128, 768)},
          {"235B-A22B", largest}};
}

}  // namespace

Family family() {
  std::vector<HfName> hf_names = llama3::family().hf_names;
  hf_names.push_back({"attention.q_norm.weight", "self_attn.q_norm.weight", true});
  hf_names.push_back({"attention.k_norm.weight", "self_attn.k_norm.weight", true});
  std::ranges::copy(usual_hf_expert_names(), std::back_inserter(hf_names));
  return {.name = "qwen3",
          .flavors = flavors(),
          .build = build,
          .plan = plan,
          .hf_model_type = "qwen3",
          .hf_architecture = "Qwen3ForCausalLM",
          .hf_names = hf_names,
          .hf_default_head_dim = 128,
          .hf_defaults = kHfDefaults,
          .hf_with_experts = HfClass{"qwen3_moe", "Qwen3MoeForCausalLM", kHfDefaultsWithExperts}};
}

}  // namespace meshtrain::models::qwen3
