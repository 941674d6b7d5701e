// Ministral (Mistral AI 2024): a Mistral with a sliding window in only some of its layers.

#include "models/families.h"

namespace meshtrain::models::ministral {
namespace {

constexpr const char* kHfDefaults = R"({
  "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
  "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072,
  "eos_token_id": 2, "sliding_window": 4096, "layer_types": null})";

std::vector<Flavor> flavors() {
  const ModelSizes debug{.vocab_size = 2048, .sliding_window = 128, .window_pattern = "FSSS"};
  const ModelSizes published{
      .vocab_size = 131072, .rope_theta = 1e8, .sliding_window = 32768, .window_pattern = "FSSS"};
  return {{"debugmodel", debug.with_shape(256, 8, 8, 2, 768)},
          {"8B", published.with_shape(4096, 36, 32, 8, 12288)}};
}

}  // namespace

Family family() {
  Family ministral = mistral::family();
  ministral.name = "ministral";
  ministral.flavors = flavors();
  ministral.hf_classes = {{"ministral", "MinistralForCausalLM", kHfDefaults}};
  return ministral;
}

}  // namespace meshtrain::models::ministral
