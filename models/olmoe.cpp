// OLMoE (Muennighoff et al. 2024): a Llama with experts, which normalises its queries and keys
// across all heads.

#include "models/families.h"
#include "models/hf_fields.h"

namespace meshtrain::models::olmoe {
namespace {

constexpr const char* kHfDefaults = R"({
  "vocab_size": 50304, "hidden_size": 2048, "intermediate_size": 2048, "num_hidden_layers": 16,
  "num_attention_heads": 16, "max_position_embeddings": 4096, "eos_token_id": 50279,
  "rms_norm_eps": 1e-5, "attention_bias": false, "num_experts": 64, "num_experts_per_tok": 8,
  "norm_topk_prob": false})";

std::vector<Flavor> flavors() {
  const ModelSizes debug{.vocab_size = 2048, .num_experts = 8, .top_k = 2};
  const ModelSizes published{.vocab_size = 50304, .num_experts = 64, .top_k = 8};
  return {{"debugmodel", debug.with_shape(256, 6, 8, 8, 128)},
          {"1B-7B", published.with_shape(2048, 16, 16, 16, 1024)}};
}

void read_config(const HfFields& config, HfModel& /*model*/) { config.expect("clip_qkv", nullptr); }

void write_config(const ModelSizes& sizes, io::Json& /*config*/) {
  if (sizes.n_heads * sizes.head_dim == sizes.dim) return;
  throw InputError("model.head_dim is ", sizes.head_dim, ", but the olmoe of `transformers` needs ",
                   "dim / n_heads, so the model cannot be exported");
}

}  // namespace

Family family() {
  Family olmoe = llama3::family();
  olmoe.name = "olmoe";
  olmoe.flavors = flavors();
  olmoe.default_sizes = {.num_experts = 8, .qk_norm = "projection"};
  olmoe.balancing = {.loss = 0.01};
  olmoe.hf_classes = {{"olmoe", "OlmoeForCausalLM", kHfDefaults, read_config, write_config}};
  for (const HfName& name : hf_expert_names()) olmoe.hf_names.push_back(name);
  return olmoe;
}

}  // namespace meshtrain::models::olmoe
