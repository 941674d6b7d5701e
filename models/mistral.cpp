// Mistral (Jiang et al. 2023): a Llama with a sliding window.

#include "models/families.h"

namespace meshtrain::models::mistral {
namespace {

constexpr const char* kHfDefaults = R"({
  "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
  "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072,
  "eos_token_id": 2, "sliding_window": 4096})";

std::vector<Flavor> flavors() {
  const ModelSizes debug{.vocab_size = 2048, .sliding_window = 128};
  const ModelSizes published{.vocab_size = 32000, .sliding_window = 4096};
  return {{"debugmodel", debug.with_shape(256, 6, 8, 2, 768)},
          {"7B", published.with_shape(4096, 32, 32, 8, 14336)}};
}

}  // namespace

Family family() {
  Family mistral = llama3::family();
  mistral.name = "mistral";
  mistral.flavors = flavors();
  mistral.hf_classes = {{"mistral", "MistralForCausalLM", kHfDefaults}};
  mistral.hf_classes[0].multimodal_types = {"mistral3"};
  return mistral;
}

}  // namespace meshtrain::models::mistral
