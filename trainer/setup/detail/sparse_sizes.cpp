#include "trainer/setup/detail/sparse_sizes.h"

#include "diagnostics/error.h"

namespace meshtrain::trainer {
namespace {

void check_routing(const models::ModelSizes& sizes) {
  const int64_t groups = sizes.num_expert_groups;
  if (sizes.num_limited_groups > groups) {
    throw InputError("model.num_limited_groups is ", sizes.num_limited_groups,
                     "; it must be at most model.num_expert_groups = ", groups);
  }
  if (sizes.num_experts % groups != 0) {
    throw InputError("model.num_expert_groups is ", groups,
                     "; it must divide model.num_experts = ", sizes.num_experts);
  }
  const int64_t open = sizes.num_experts / groups * sizes.num_limited_groups;
  if (sizes.top_k > open) {
    throw InputError("model.top_k is ", sizes.top_k, "; it must be at most ",
                     groups > 1 ? concat("the ", open, " experts in model.num_limited_groups")
                                : concat("model.num_experts = ", open));
  }
}

void check_width(const char* what, int64_t width) {
  constexpr int64_t kWidest = int64_t{1} << 22;
  if (width > kWidest) throw InputError(what, " is ", width, "; it must be at most ", kWidest);
}

}  // namespace

void resolve_expert_sizes(models::ModelSizes& sizes, const models::ModelSizes& base,
                          const Config::Model& model) {
  if (sizes.moe_pattern.find_first_not_of("MD") != std::string::npos) {
    throw InputError("model.moe_pattern is \"", sizes.moe_pattern,
                     "\"; it must have only M, for a layer with experts, and D, for a dense one");
  }
  if (sizes.num_experts == 0 && !model.num_experts) {
#define MESHTRAIN_REFUSE(key) \
  if (model.key) throw InputError("model." #key " is set, which needs model.num_experts");
    MESHTRAIN_EXPERT_SIZES(MESHTRAIN_REFUSE)
#undef MESHTRAIN_REFUSE
  }
  // What followed from another size in `base` goes on following it.
  if (!model.moe_inter_dim && base.moe_inter_dim == base.ffn_hidden_dim) sizes.moe_inter_dim = 0;
  if (!model.num_limited_groups && base.num_limited_groups == base.num_expert_groups)
    sizes.num_limited_groups = 0;
  sizes.settle_experts();
  if (sizes.num_experts == 0) return;
  check_routing(sizes);
  if (sizes.mlp_bias)
    throw InputError("model.mlp_bias is true, but experts have no biases. Unset it");
  constexpr double kMostElements = 0x1p44;
  if (static_cast<double>(sizes.num_experts * sizes.moe_inter_dim) *
          static_cast<double>(sizes.dim) >
      kMostElements)
    throw InputError("model.num_experts * moe_inter_dim * dim must be at most 2^44");
  check_width("model.num_shared_experts * moe_inter_dim",
              sizes.num_shared_experts * sizes.moe_inter_dim);
}

void resolve_latent_sizes(models::ModelSizes& sizes, const models::ModelSizes& base,
                          const Config::Model& model, bool family_has_it) {
  if (!family_has_it) {
#define MESHTRAIN_REFUSE(key)                                                                 \
  if (model.key)                                                                              \
    throw InputError("model." #key " is set, but ", model.name, " has no latent attention. ", \
                     "Unset it, or set model.name = \"deepseek_v3\"");
    MESHTRAIN_LATENT_SIZES(MESHTRAIN_REFUSE)
#undef MESHTRAIN_REFUSE
    return;
  }
  if (sizes.qk_nope_head_dim % 2 != 0 || sizes.qk_rope_head_dim % 2 != 0) {
    throw InputError("model.qk_nope_head_dim is ", sizes.qk_nope_head_dim,
                     " and model.qk_rope_head_dim is ", sizes.qk_rope_head_dim,
                     "; RoPE needs both to be even");
  }
  sizes.head_dim = sizes.qk_nope_head_dim + sizes.qk_rope_head_dim;
  sizes.n_kv_heads = sizes.n_heads;
  if (model.head_dim && *model.head_dim != sizes.head_dim) {
    throw InputError("model.head_dim is ", *model.head_dim, ", but with latent attention it is ",
                     "qk_nope_head_dim + qk_rope_head_dim = ", sizes.head_dim,
                     ". Set those instead");
  }
  if (model.n_kv_heads && *model.n_kv_heads != sizes.n_heads) {
    throw InputError("model.n_kv_heads is ", *model.n_kv_heads,
                     ", but with latent attention each head has its own keys. Unset it");
  }
  check_width("model.n_heads * v_head_dim",
              std::min(sizes.n_heads, int64_t{1} << 30) * sizes.v_head_dim);
  if (model.rope_mscale > 0 && !model.rope_scaling && base.rope_type.empty())
    throw InputError("model.rope_mscale is set, which needs model.rope_scaling");
  if (!model.rope_mscale && sizes.rope_type == "yarn" && base.rope_type != "yarn")
    sizes.rope_mscale = 1;
}

}  // namespace meshtrain::trainer
