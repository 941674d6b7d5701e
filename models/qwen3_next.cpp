// Qwen3-Next (Qwen Team 2025): three layers of four have a Gated DeltaNet, and the fourth has gated
// attention. Its experts have a shared one behind a gate.

#include "models/delta_net.h"
#include "models/families.h"

namespace meshtrain::models::qwen3_next {
namespace {

constexpr const char* kHfDefaults = R"({
  "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 48,
  "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "attention_bias": false,
  "max_position_embeddings": 32768, "partial_rotary_factor": 0.25, "linear_num_key_heads": 16,
  "linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
  "num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512,
  "shared_expert_intermediate_size": 512, "norm_topk_prob": true, "decoder_sparse_step": 1})";

ModelSizes default_sizes() {
  ModelSizes sizes = qwen3::family().default_sizes;
  sizes.rope_theta = 1e7;
  sizes.rope_fraction = 0.25;
  sizes.norm_eps = 1e-6;
  sizes.zero_centered_norms = true;
  sizes.attention_gate = true;
  sizes.num_experts = 8;
  sizes.num_shared_experts = 1;
  sizes.shared_expert_gate = true;
  return sizes;
}

std::vector<Flavor> flavors() {
  ModelSizes debug = default_sizes().with_shape(256, 4, 4, 2, 512);
  debug.vocab_size = 2048;
  debug.moe_inter_dim = 256;
  common::set_delta_heads(debug, {.key = 2, .value = 4, .key_dim = 64, .value_dim = 64});
  ModelSizes published = default_sizes().with_shape(2048, 48, 16, 2, 5120);
  published.head_dim = 256;
  published.vocab_size = 151936;
  published.num_experts = 512;
  published.top_k = 10;
  published.moe_inter_dim = 512;
  common::set_delta_heads(published, {.key = 16, .value = 32, .key_dim = 128, .value_dim = 128});
  return {{"debugmodel", debug}, {"80B-A3B", published}};
}

/// Each head's queries are followed by its gates.
HfRule beside_gates(int64_t index) {
  return hf::concatenated_by_head(
      index, [](const ModelSizes& sizes) { return std::vector{sizes.head_dim, sizes.head_dim}; });
}

/// Each head of keys has its query, its key, and its value heads' values and gates together.
HfRule in_qkvz(int64_t index) {
  return hf::concatenated_by_head(index, [](const ModelSizes& sizes) {
    const nn::DeltaHeads heads = common::delta_heads_of(sizes);
    const int64_t values = heads.group() * heads.value_dim;
    return std::vector{heads.key_dim, heads.key_dim, values, values};
  });
}

HfRule in_ba(int64_t index) {
  return hf::concatenated_by_head(index, [](const ModelSizes& sizes) {
    return std::vector<int64_t>(2, common::delta_heads_of(sizes).group());
  });
}

std::vector<HfName> special_names() {
  return {{"attention.wq.weight", "self_attn.q_proj.weight", {hf::rotary(), beside_gates(0)}},
          {"attention.wq.bias", "self_attn.q_proj.bias", {hf::rotary(), beside_gates(0)}},
          {"attention.wg.weight", "self_attn.q_proj.weight", {beside_gates(1)}},
          {"attention.wg.bias", "self_attn.q_proj.bias", {beside_gates(1)}},
          {"delta_net.wq.weight", "linear_attn.in_proj_qkvz.weight", {in_qkvz(0)}},
          {"delta_net.wk.weight", "linear_attn.in_proj_qkvz.weight", {in_qkvz(1)}},
          {"delta_net.wv.weight", "linear_attn.in_proj_qkvz.weight", {in_qkvz(2)}},
          {"delta_net.wz.weight", "linear_attn.in_proj_qkvz.weight", {in_qkvz(3)}},
          {"delta_net.wb.weight", "linear_attn.in_proj_ba.weight", {in_ba(0)}},
          {"delta_net.wa.weight", "linear_attn.in_proj_ba.weight", {in_ba(1)}},
          {"moe.shared_experts.w1.weight", "mlp.shared_expert.gate_proj.weight"},
          {"moe.shared_experts.w3.weight", "mlp.shared_expert.up_proj.weight"},
          {"moe.shared_experts.w2.weight", "mlp.shared_expert.down_proj.weight"},
          {"moe.shared_gate.weight", "mlp.shared_expert_gate.weight"}};
}

}  // namespace

Family family() {
  Family qwen = common::with_delta_net(qwen3::family());
  qwen.name = "qwen3_next";
  qwen.flavors = flavors();
  qwen.default_sizes = default_sizes();
  qwen.hf_classes = {{"qwen3_next", "Qwen3NextForCausalLM", kHfDefaults, common::read_hybrid_config,
                      common::write_hybrid_config}};
  const std::vector<HfName> special = special_names();
  qwen.hf_names.insert(qwen.hf_names.begin(), special.begin(), special.end());
  return qwen;
}

}  // namespace meshtrain::models::qwen3_next
