// Granite 3 (Granite Team 2024): a Llama with the four factors of the maximal update
// parametrization.

#include <cmath>

#include "models/families.h"
#include "models/hf_config.h"
#include "models/hf_fields.h"

namespace meshtrain::models::granite {
namespace {

constexpr const char* kHfDefaults = R"({
  "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
  "num_attention_heads": 32, "max_position_embeddings": 2048, "eos_token_id": 2,
  "attention_bias": false, "mlp_bias": false, "embedding_multiplier": 1,
  "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1})";

ModelSizes with_factors(ModelSizes sizes) {
  sizes.embedding_scale = 12;
  sizes.attention_scale = 1 / static_cast<double>(sizes.head_dim);
  sizes.residual_scale = 0.22;
  sizes.logit_divisor = static_cast<double>(sizes.dim) / 256;
  return sizes;
}

/// The sizes are those of Granite 3.3.
std::vector<Flavor> flavors() {
  const ModelSizes base{.vocab_size = 49159, .rope_theta = 1e7, .tie_embeddings = true};
  ModelSizes debug = base.with_shape(256, 6, 8, 2, 768);
  debug.vocab_size = 2048;
  return {{"debugmodel", with_factors(debug)},
          {"2B", with_factors(base.with_shape(2048, 40, 32, 8, 8192))},
          {"8B", with_factors(base.with_shape(4096, 40, 32, 8, 12800))}};
}

/// The file has no spelling for our default, which is 0.
void read_config(const HfFields& config, HfModel& model) {
  model.sizes.attention_scale = config.get<double>("attention_multiplier");
}

void write_config(const ModelSizes& sizes, io::Json& config) {
  if (sizes.attention_scale == 0)
    config["attention_multiplier"] = 1 / std::sqrt(static_cast<double>(sizes.head_dim));
}

}  // namespace

Family family() {
  Family granite = llama3::family();
  granite.name = "granite";
  granite.flavors = flavors();
  granite.hf_classes = {{"granite", "GraniteForCausalLM", kHfDefaults, read_config, write_config}};
  return granite;
}

}  // namespace meshtrain::models::granite
