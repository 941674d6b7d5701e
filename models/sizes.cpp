#include "models/sizes.h"

#include <algorithm>

#include "nn/rope.h"

namespace meshtrain::models {

void ModelSizes::settle_rope() {
  using nn::RopeScaling;
  if (rope_scaling == 0) rope_scaling = 1;
  const bool is_yarn = rope_type == "yarn";
  if (rope_scaling == 1 && (!is_yarn || rope_attention_factor == 0)) {
    rope_type.clear();
  } else if (rope_type.empty()) {
    rope_type = "llama3";
  }
  if (rope_type.empty()) rope_mscale = 0;
  if (rope_type != "yarn") {
    rope_attention_factor = 0;
    rope_smooth_ramp = false;
  }
  if (rope_type.empty() || rope_type == "linear") {
    rope_original_context = 0;
    rope_slow_turns = rope_fast_turns = 0;
    return;
  }
  constexpr double kYarnFastTurns = 32;
  if (rope_slow_turns == 0) rope_slow_turns = RopeScaling::kLowFrequencyFactor;
  if (rope_fast_turns == 0) {
    rope_fast_turns = is_yarn ? kYarnFastTurns : RopeScaling::kHighFrequencyFactor;
  }
  if (!is_yarn && rope_original_context == 0) rope_original_context = RopeScaling::kOriginalContext;
}

int64_t ModelSizes::sparse_layers() const {
  int64_t count = 0;
  for (int64_t layer = 0; layer < n_layers; ++layer) count += is_sparse(layer) ? 1 : 0;
  return count;
}

void ModelSizes::settle_experts() {
  if (num_experts == 0) {
#define MESHTRAIN_UNSET(key) key = {};
    MESHTRAIN_EXPERT_SIZES(MESHTRAIN_UNSET)
#undef MESHTRAIN_UNSET
    return;
  }
  if (top_k == 0) top_k = std::min<int64_t>(2, num_experts);
  if (moe_inter_dim == 0) moe_inter_dim = ffn_hidden_dim;
  if (score_func.empty()) score_func = "softmax";
  if (route_scale == 0) route_scale = 1;
  if (num_expert_groups == 0) num_expert_groups = 1;
  if (num_limited_groups == 0) num_limited_groups = num_expert_groups;
  n_dense_layers = std::min(n_dense_layers, n_layers);
  if (moe_pattern.empty()) return;
  // A pattern stays only if dense layers at the start cannot say the same.
  std::string layers;
  for (int64_t layer = 0; layer < n_layers; ++layer) layers += is_sparse(layer) ? 'M' : 'D';
  const bool dense_come_first = std::ranges::is_sorted(layers);
  n_dense_layers = dense_come_first ? std::ranges::count(layers, 'D') : 0;
  moe_pattern = dense_come_first ? "" : layers;
}

}  // namespace meshtrain::models
