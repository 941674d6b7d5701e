// The text model of Qwen3.5 with experts (Qwen Team 2026), which are those of Qwen3-Next.

#include <algorithm>

#include "models/delta_net.h"
#include "models/families.h"

namespace meshtrain::models::qwen3_5_moe_text {
namespace {

// The class has no dense layers and no "intermediate_size", so that default shapes no tensor.
constexpr const char* kHfDefaults = R"({
  "vocab_size": 248320, "hidden_size": 2048, "intermediate_size": 512, "num_hidden_layers": 40,
  "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "attention_bias": false,
  "max_position_embeddings": 32768, "partial_rotary_factor": 0.25, "linear_num_key_heads": 16,
  "linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
  "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
  "shared_expert_intermediate_size": 512})";

std::vector<Flavor> flavors(const Family& next) {
  const auto with = [&](int64_t value_heads, int64_t experts, int64_t top_k) {
    ModelSizes sizes = next.default_sizes;
    sizes.head_dim = 256;
    sizes.vocab_size = 248320;
    sizes.num_experts = experts;
    sizes.top_k = top_k;
    common::set_delta_heads(sizes,
                            {.key = 16, .value = value_heads, .key_dim = 128, .value_dim = 128});
    return sizes;
  };
  return {next.flavor("debugmodel"),
          {"35B-A3B", with(32, 256, 8).with_shape(2048, 40, 16, 2, 512)},
          {"122B-A10B", with(64, 256, 8).with_shape(3072, 48, 32, 2, 1024)},
          {"397B-A17B", with(64, 512, 10).with_shape(4096, 60, 32, 2, 1024)}};
}

}  // namespace

Family family() {
  const Family next = qwen3_next::family();
  Family qwen = qwen3_5_text::family();
  qwen.name = "qwen3_5_moe_text";
  qwen.flavors = flavors(next);
  qwen.default_sizes = next.default_sizes;
  qwen.hf_classes = {{"qwen3_5_moe_text",
                      "Qwen3_5MoeForCausalLM",
                      kHfDefaults,
                      common::read_hybrid_config,
                      common::write_hybrid_config,
                      {"qwen3_5_moe"}}};
  // An export writes the first name, which for this family is that of the experts in one tensor.
  std::ranges::stable_partition(qwen.hf_names, [](const HfName& name) { return !name.is_stack(); });
  return qwen;
}

}  // namespace meshtrain::models::qwen3_5_moe_text
