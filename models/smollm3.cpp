// SmolLM3 (Bakouch et al. 2025): a Llama in which every fourth layer has no RoPE.

#include <algorithm>

#include "models/families.h"
#include "models/hf_config.h"
#include "models/hf_fields.h"

namespace meshtrain::models::smollm3 {
namespace {

constexpr const char* kHfDefaults = R"({
  "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36,
  "num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 32768,
  "eos_token_id": 128001, "tie_word_embeddings": true, "rope_theta": 2e6, "attention_bias": false,
  "mlp_bias": false, "use_sliding_window": false, "sliding_window": null, "layer_types": null,
  "no_rope_layer_interval": 4})";

std::vector<Flavor> flavors() {
  const ModelSizes base{
      .vocab_size = 128256, .rope_theta = 5e6, .norm_eps = 1e-6, .tie_embeddings = true};
  ModelSizes debug = base.with_shape(256, 8, 8, 2, 768);
  debug.vocab_size = 2048;
  return {{"debugmodel", debug}, {"3B", base.with_shape(2048, 36, 16, 4, 11008)}};
}

/// In spite of its name, `no_rope_layers` has a 1 for each layer with RoPE.
void read_config(const HfFields& config, HfModel& model) {
  ModelSizes& sizes = model.sizes;
  const io::Json listed = config.raw("no_rope_layers");
  const auto is_flag = [](const io::Json& item) { return item == 0 || item == 1; };
  if (!listed.is_null() && (!listed.is_array() || std::ssize(listed) < sizes.n_layers ||
                            !std::ranges::all_of(listed, is_flag))) {
    config.refuse("no_rope_layers", "0 or 1 for each layer");
  }
  const auto interval = config.get<int64_t>("no_rope_layer_interval");
  std::string windows;
  sizes.rope_pattern.clear();
  for (int64_t layer = 0; layer < std::min(sizes.n_layers, kMostLayers); ++layer) {
    const bool has_rope = listed.is_null() ? (layer + 1) % interval != 0 : listed[layer] == 1;
    sizes.rope_pattern += has_rope ? 'R' : 'N';
    windows += has_rope ? 'F' : 'S';
  }
  if (sizes.sliding_window > 0 && !config.has("layer_types")) sizes.window_pattern = windows;
}

void write_config(const ModelSizes& sizes, io::Json& config) {
  for (int64_t layer = 0; layer < sizes.n_layers; ++layer)
    config["no_rope_layers"].push_back(sizes.has_rope(layer) ? 1 : 0);
}

}  // namespace

Family family() {
  Family smol = llama3::family();
  smol.name = "smollm3";
  smol.flavors = flavors();
  smol.default_sizes.rope_pattern = "RRRN";
  smol.hf_classes = {{"smollm3", "SmolLM3ForCausalLM", kHfDefaults, read_config, write_config}};
  return smol;
}

}  // namespace meshtrain::models::smollm3
