// Kimi K2 (Kimi Team 2025): a DeepSeek-V3 with more experts, fewer heads and no groups.

#include "models/families.h"
#include "models/hf_config.h"

namespace meshtrain::models::kimi_k2 {
namespace {

ModelSizes with_routing(ModelSizes sizes) {
  sizes.rope_theta = 50000;
  sizes.score_func = "sigmoid";
  sizes.route_norm = true;
  sizes.route_scale = 2.827;
  sizes.num_shared_experts = 1;
  sizes.num_expert_groups = sizes.num_limited_groups = 0;
  return sizes;
}

std::vector<Flavor> flavors(const Family& deepseek) {
  ModelSizes published = with_routing(deepseek.flavor("671B").sizes);
  published.vocab_size = 163840;
  published.n_heads = 64;
  published.n_dense_layers = 1;
  published.num_experts = 384;
  published.rope_type = "yarn";
  published.rope_scaling = 32;
  published.rope_original_context = 4096;
  published.rope_fast_turns = 1;
  published.set("rope_mscale", 1.0);
  return {{"debugmodel", with_routing(deepseek.flavor("debugmodel").sizes)},
          {"1T-A32B", published}};
}

}  // namespace

Family family() {
  Family kimi = deepseek_v3::family();
  kimi.name = "kimi_k2";
  kimi.flavors = flavors(kimi);
  kimi.default_sizes = with_routing(kimi.default_sizes);
  // `transformers` knows the published type only through the folder's own code. An export names
  // DeepSeek's, which is the second class, so that it loads without that code.
  const HfClass deepseek = kimi.hf_classes.front();
  HfClass published = deepseek;
  published.model_type = "kimi_k2";
  published.read = [deepseek](const HfFields& config, HfModel& model) {
    deepseek.read(config, model);
    model.changes_on_export["model_type"] = deepseek.model_type;
  };
  kimi.hf_classes = {published, deepseek};
  return kimi;
}

}  // namespace meshtrain::models::kimi_k2
