#include "models/hf_feed_forward.h"

namespace meshtrain::models {
namespace {

const char* activation_key(const io::Json& defaults) {
  return defaults.contains("hidden_activation") ? "hidden_activation" : "hidden_act";
}

/// A class that has a limit always clamps, whatever its "hidden_act" says.
bool always_clamps(const io::Json& defaults) { return defaults.contains("swiglu_limit"); }

}  // namespace

void imply_hf_feed_forward(const io::Json& defaults, ModelSizes& sizes) {
  if (!defaults.contains("shared_expert_intermediate_size")) return;
  sizes.num_shared_experts = 1;
  sizes.shared_expert_gate = true;
}

void read_hf_feed_forward(const HfFields& config, const io::Json& defaults, ModelSizes& sizes) {
  imply_hf_feed_forward(defaults, sizes);
  const char* key = activation_key(defaults);
  const auto name = config.get<std::string>(key, "silu");
  if (always_clamps(defaults)) {
    sizes.activation = "clamped_swiglu";
  } else if (name == "silu" || name == "swish") {
    sizes.activation = "swiglu";
  } else if (name == "gelu_pytorch_tanh" || name == "gelu_new") {
    sizes.activation = "geglu";
  } else {
    config.refuse(key, R"("silu" or "gelu_pytorch_tanh")");
  }
}

bool write_hf_activation(const ModelSizes& sizes, const io::Json& defaults, io::Json& config) {
  config[activation_key(defaults)] = sizes.activation == "geglu" ? "gelu_pytorch_tanh" : "silu";
  return always_clamps(defaults) == (sizes.activation == "clamped_swiglu");
}

}  // namespace meshtrain::models
