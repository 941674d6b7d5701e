#include "models/common/plan.h"

#include "models/deepseek_v3/family.h"
#include "models/deepseek_v3/model.h"
#include "parallel/tensor/styles.h"

namespace meshtrain::models::deepseek_v3 {

// The narrow projections see only this rank's tokens, so what is all-gathered is the latent.
parallel::Plan plan(const ModelSizes& sizes) {
  parallel::Plan table = common::plan_without_attention(sizes);
  const auto add = [&](const std::string& name, const parallel::Style& style) {
    table.emplace_back("layers.*.attention." + name, style);
  };
  if (sizes.q_lora_rank > 0) {
    add("wq_a", parallel::sequence_parallel());
    add("q_norm", parallel::sequence_parallel());
  }
  add(sizes.q_lora_rank > 0 ? "wq_b" : "wq", parallel::colwise());
  add("wkv_a", parallel::sequence_parallel());
  add("kv_norm", parallel::sequence_parallel());
  add("wkv_b", parallel::colwise());
  add("heads", [](nn::Module& module, const parallel::TensorParallel& parallel) {
    dynamic_cast<LatentHeads&>(module).set_token_exchange(parallel.tokens);
  });
  add("core", parallel::split_heads());
  add("wo", parallel::rowwise());
  return table;
}

}  // namespace meshtrain::models::deepseek_v3
