// Phi-3 and Phi-4 (Abdin et al. 2024): a Llama whose folder stores fused projections. RoPE may
// rotate a part of each head, and is scaled by LongRoPE.

#include "models/families.h"
#include "models/hf_config.h"
#include "models/hf_fields.h"

namespace meshtrain::models::phi3 {
namespace {

constexpr const char* kHfDefaults = R"({
  "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 32,
  "num_attention_heads": 32, "max_position_embeddings": 4096, "eos_token_id": 32000,
  "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "partial_rotary_factor": 1,
  "sliding_window": null})";

/// LongRoPE's factors are searched for a trained model, so no flavor has any.
std::vector<Flavor> flavors() {
  const ModelSizes debug{.vocab_size = 2048, .rope_fraction = 0.75};
  const ModelSizes third{.vocab_size = 32064, .sliding_window = 2047};
  const ModelSizes fourth{.vocab_size = 100352, .rope_theta = 250000};
  const ModelSizes fourth_mini{.vocab_size = 200064, .tie_embeddings = true, .rope_fraction = 0.75};
  return {{"debugmodel", debug.with_shape(256, 6, 8, 2, 768)},
          {"mini", third.with_shape(3072, 32, 32, 32, 8192)},
          {"medium", third.with_shape(5120, 40, 40, 10, 17920)},
          {"4-mini", fourth_mini.with_shape(3072, 32, 24, 8, 8192)},
          {"4", fourth.with_shape(5120, 40, 40, 10, 17920)}};
}

std::vector<HfName> fused_names() {
  const auto part_of_qkv = [](int64_t index) {
    return hf::concatenated(index, /*dim=*/0, [](const ModelSizes& sizes) {
      const int64_t keys = sizes.n_kv_heads * sizes.head_dim;
      return std::vector{sizes.n_heads * sizes.head_dim, keys, keys};
    });
  };
  return {{"attention.wq.weight", "self_attn.qkv_proj.weight", {hf::rotary(), part_of_qkv(0)}},
          {"attention.wk.weight", "self_attn.qkv_proj.weight", {hf::rotary(), part_of_qkv(1)}},
          {"attention.wv.weight", "self_attn.qkv_proj.weight", {part_of_qkv(2)}},
          {"feed_forward.w1.weight", "mlp.gate_up_proj.weight", {hf::concatenated(0, /*dim=*/0)}},
          {"feed_forward.w3.weight", "mlp.gate_up_proj.weight", {hf::concatenated(1, /*dim=*/0)}}};
}

void write_config(const ModelSizes& sizes, io::Json& /*config*/) {
  if (sizes.rope_type.empty() || sizes.rope_type == "longrope") return;
  throw InputError("model.rope_type is \"", sizes.rope_type, "\", but the phi3 of `transformers` ",
                   "has only longrope, so the model cannot be exported");
}

}  // namespace

Family family() {
  Family phi = llama3::family();
  phi.name = "phi3";
  phi.flavors = flavors();
  phi.hf_classes = {
      {"phi3", "Phi3ForCausalLM", kHfDefaults, read_window_of_all_layers, write_config}};
  const std::vector<HfName> fused = fused_names();
  phi.hf_names.insert(phi.hf_names.begin(), fused.begin(), fused.end());
  return phi;
}

}  // namespace meshtrain::models::phi3
