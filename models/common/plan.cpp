#include "models/common/plan.h"

#include "parallel/expert/expert_parallel.h"
#include "parallel/tensor/styles.h"

namespace meshtrain::models::common {

parallel::Plan decoder_plan(const ModelSizes& sizes, const parallel::Plan& attention) {
  parallel::Plan plan{
      {"tok_embeddings", parallel::vocabulary_parallel_embedding()},
      {"layers.*.attention_norm", parallel::sequence_parallel()},
      {"layers.*.ffn_norm", parallel::sequence_parallel()},
  };
  for (const auto& [name, style] : attention)
    plan.emplace_back("layers.*.attention." + name, style);
  const auto add_swiglu = [&](const std::string& name) {
    plan.emplace_back(name + ".w1", parallel::colwise());
    plan.emplace_back(name + ".w3", parallel::colwise());
    plan.emplace_back(name + ".w2", parallel::rowwise());
  };
  const int64_t sparse = sizes.sparse_layers();
  if (sparse < sizes.n_layers || sparse == 0) add_swiglu("layers.*.feed_forward");
  if (sparse > 0) plan.emplace_back("layers.*.moe", parallel::expert_parallel());
  if (sparse > 0 && sizes.num_shared_experts > 0) add_swiglu("layers.*.moe.shared_experts");
  plan.emplace_back("norm", parallel::sequence_parallel());
  plan.emplace_back("output", parallel::vocabulary_parallel_loss());
  return plan;
}

}  // namespace meshtrain::models::common
