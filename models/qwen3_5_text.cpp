// The text model of the dense Qwen3.5 (Qwen Team 2026): Qwen3-Next without experts. Its folders
// store the DeltaNet's projections in another order.

#include "models/delta_net.h"
#include "models/families.h"

namespace meshtrain::models::qwen3_5_text {
namespace {

constexpr const char* kHfDefaults = R"({
  "vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32,
  "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "attention_bias": false,
  "max_position_embeddings": 32768, "partial_rotary_factor": 0.25, "linear_num_key_heads": 16,
  "linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128})";

std::vector<Flavor> flavors(const ModelSizes& defaults) {
  ModelSizes debug = defaults.with_shape(256, 8, 4, 2, 512);
  debug.vocab_size = 2048;
  common::set_delta_heads(debug, {.key = 2, .value = 4, .key_dim = 64, .value_dim = 64});
  const auto with = [&](int64_t value_heads, bool is_tied) {
    ModelSizes sizes = defaults;
    sizes.head_dim = 256;
    sizes.vocab_size = 248320;
    sizes.tie_embeddings = is_tied;
    common::set_delta_heads(sizes,
                            {.key = 16, .value = value_heads, .key_dim = 128, .value_dim = 128});
    return sizes;
  };
  return {{"debugmodel", debug},
          {"0.8B", with(16, true).with_shape(1024, 24, 8, 2, 3584)},
          {"2B", with(16, true).with_shape(2048, 24, 8, 2, 6144)},
          {"4B", with(32, true).with_shape(2560, 32, 16, 4, 9216)},
          {"9B", with(32, false).with_shape(4096, 32, 16, 4, 12288)},
          {"27B", with(48, false).with_shape(5120, 64, 24, 4, 17408)}};
}

HfRule in_qkv(int64_t index) {
  return hf::concatenated(index, /*dim=*/0, [](const ModelSizes& sizes) {
    const nn::DeltaHeads heads = common::delta_heads_of(sizes);
    return std::vector{heads.key_width(), heads.key_width(), heads.value_width()};
  });
}

}  // namespace

Family family() {
  Family qwen = qwen3_next::family();
  qwen.name = "qwen3_5_text";
  qwen.default_sizes.num_experts = qwen.default_sizes.num_shared_experts = 0;
  qwen.default_sizes.shared_expert_gate = false;
  qwen.flavors = flavors(qwen.default_sizes);
  qwen.hf_classes = {{"qwen3_5_text",
                      "Qwen3_5ForCausalLM",
                      kHfDefaults,
                      common::read_hybrid_config,
                      common::write_hybrid_config,
                      {"qwen3_5"}}};
  qwen.hf_names.insert(qwen.hf_names.begin(),
                       {{"delta_net.wq.weight", "linear_attn.in_proj_qkv.weight", {in_qkv(0)}},
                        {"delta_net.wk.weight", "linear_attn.in_proj_qkv.weight", {in_qkv(1)}},
                        {"delta_net.wv.weight", "linear_attn.in_proj_qkv.weight", {in_qkv(2)}},
                        {"delta_net.wz.weight", "linear_attn.in_proj_z.weight"},
                        {"delta_net.wb.weight", "linear_attn.in_proj_b.weight"},
                        {"delta_net.wa.weight", "linear_attn.in_proj_a.weight"}});
  return qwen;
}

}  // namespace meshtrain::models::qwen3_5_text
