// OLMo 3 (Team OLMo 2025): an OLMo 2 with a sliding window in three layers of four. RoPE is scaled
// only in the others.

#include "models/families.h"

namespace meshtrain::models::olmo3 {
namespace {

constexpr const char* kHfDefaults = R"({
  "vocab_size": 50304, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
  "num_attention_heads": 32, "max_position_embeddings": 2048, "eos_token_id": 50279,
  "rms_norm_eps": 1e-5, "attention_bias": false, "sliding_window": 4096, "layer_types": null,
  "sliding_window_pattern": 4, "rope_parameters": {
    "full_attention": {"rope_theta": 5e5}, "sliding_attention": {"rope_theta": 5e5}}})";

std::vector<Flavor> flavors(ModelSizes base) {
  base.norm_eps = 1e-6;
  base.vocab_size = 2048;
  ModelSizes debug = base.with_shape(256, 8, 8, 8, 768);
  debug.sliding_window = 128;
  base.vocab_size = 100278;
  base.rope_type = "yarn";
  base.rope_scaling = 8;
  base.rope_original_context = 8192;
  return {{"debugmodel", debug},
          {"7B", base.with_shape(4096, 32, 32, 32, 11008)},
          {"32B", base.with_shape(5120, 64, 40, 8, 27648)}};
}

}  // namespace

Family family() {
  Family olmo = olmo2::family();
  olmo.name = "olmo3";
  olmo.default_sizes.rope_theta = 500000;
  olmo.default_sizes.sliding_window = 4096;
  olmo.default_sizes.window_pattern = "SSSF";
  olmo.default_sizes.window_rope_scaling = 1;
  olmo.flavors = flavors(olmo.default_sizes);
  olmo.hf_classes = {{"olmo3", "Olmo3ForCausalLM", kHfDefaults}};
  return olmo;
}

}  // namespace meshtrain::models::olmo3
