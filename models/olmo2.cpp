// OLMo 2 (Team OLMo 2025): a Llama that normalises the results of its sublayers in place of their
// inputs, and its queries and keys across all heads.

#include "models/families.h"

namespace meshtrain::models::olmo2 {
namespace {

constexpr const char* kHfDefaults = R"({
  "vocab_size": 50304, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
  "num_attention_heads": 32, "max_position_embeddings": 2048, "eos_token_id": 50279,
  "rms_norm_eps": 1e-5, "attention_bias": false})";

std::vector<Flavor> flavors() {
  const ModelSizes base{.vocab_size = 100352, .rope_theta = 500000, .norm_eps = 1e-6};
  ModelSizes debug = base.with_shape(256, 6, 8, 8, 768);
  debug.vocab_size = 2048;
  return {{"debugmodel", debug},
          {"1B", base.with_shape(2048, 16, 16, 16, 8192)},
          {"7B", base.with_shape(4096, 32, 32, 32, 11008)},
          {"13B", base.with_shape(5120, 40, 40, 40, 13824)},
          {"32B", base.with_shape(5120, 64, 40, 8, 27648)}};
}

}  // namespace

Family family() {
  Family olmo = llama3::family();
  olmo.name = "olmo2";
  olmo.flavors = flavors();
  olmo.default_sizes.norm_position = "after";
  olmo.default_sizes.qk_norm = "projection";
  olmo.hf_classes = {{"olmo2", "Olmo2ForCausalLM", kHfDefaults}};
  return olmo;
}

}  // namespace meshtrain::models::olmo2
