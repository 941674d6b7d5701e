// Llama 3 (Grattafiori et al. 2024): the common decoder as it is.

#include "models/decoder.h"
#include "models/families.h"

namespace meshtrain::models::llama3 {
namespace {

std::vector<Flavor> flavors() {
  const ModelSizes base{.vocab_size = 128256, .rope_theta = 500000, .rope_scaling = 8};
  ModelSizes debug = base.with_shape(256, 6, 16, 16, 768);
  debug.vocab_size = 2048;
  ModelSizes one_billion = base.with_shape(2048, 16, 32, 8, 8192);
  one_billion.rope_scaling = 32;
  one_billion.tie_embeddings = true;
  const ModelSizes eight_billion = base.with_shape(4096, 32, 32, 8, 14336);
  // torchtitan names the flavors with document masks after the kernels that serve those.
  return {{"debugmodel", debug},
          {"debugmodel_flex_attn", debug, /*document_mask=*/true},
          {"debugmodel_varlen_attn", debug, /*document_mask=*/true},
          {"1B", one_billion},
          {"8B", eight_billion},
          {"8B_flex", eight_billion, /*document_mask=*/true},
          {"8B_varlen", eight_billion, /*document_mask=*/true},
          {"70B", base.with_shape(8192, 80, 64, 8, 28672)},
          {"405B", base.with_shape(16384, 126, 128, 8, 53248)}};
}

parallel::Plan plan(const ModelSizes& sizes) {
  return common::decoder_plan(sizes, common::attention_plan(sizes));
}

constexpr const char* kHfDefaults = R"({
  "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
  "num_attention_heads": 32, "max_position_embeddings": 2048, "eos_token_id": 2,
  "attention_bias": false, "mlp_bias": false})";

std::vector<HfName> hf_names() {
  return {
      {"tok_embeddings.weight", "model.embed_tokens.weight"},
      {"attention_norm.weight", "input_layernorm.weight"},
      {"attention.wq.weight", "self_attn.q_proj.weight", {hf::rotary()}},
      {"attention.wk.weight", "self_attn.k_proj.weight", {hf::rotary()}},
      {"attention.wv.weight", "self_attn.v_proj.weight"},
      {"attention.wo.weight", "self_attn.o_proj.weight"},
      {"attention.wq.bias", "self_attn.q_proj.bias", {hf::rotary()}},
      {"attention.wk.bias", "self_attn.k_proj.bias", {hf::rotary()}},
      {"attention.wv.bias", "self_attn.v_proj.bias"},
      {"attention.wo.bias", "self_attn.o_proj.bias"},
      {"attention.q_norm.weight", "self_attn.q_norm.weight", {hf::rotary()}},
      {"attention.k_norm.weight", "self_attn.k_norm.weight", {hf::rotary()}},
      {"attention_post_norm.weight", "post_attention_layernorm.weight"},
      {"ffn_post_norm.weight", "post_feedforward_layernorm.weight"},
      {"ffn_norm.weight", "post_attention_layernorm.weight"},
      {"feed_forward.w1.weight", "mlp.gate_proj.weight"},
      {"feed_forward.w3.weight", "mlp.up_proj.weight"},
      {"feed_forward.w2.weight", "mlp.down_proj.weight"},
      {"feed_forward.w1.bias", "mlp.gate_proj.bias"},
      {"feed_forward.w3.bias", "mlp.up_proj.bias"},
      {"feed_forward.w2.bias", "mlp.down_proj.bias"},
      {"norm.weight", "model.norm.weight"},
      {"output.weight", "lm_head.weight"},
  };
}

}  // namespace

Family family() {
  return {.name = "llama3",
          .flavors = flavors(),
          .build = common::decoder_with<common::Attention>,
          .plan = plan,
          .hf_classes = {{"llama", "LlamaForCausalLM", kHfDefaults}},
          .hf_names = hf_names()};
}

}  // namespace meshtrain::models::llama3
