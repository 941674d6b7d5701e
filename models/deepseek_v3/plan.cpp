#include "models/common/plan.h"

#include "models/deepseek_v3/family.h"
#include "models/deepseek_v3/model.h"
#include "parallel/tensor/styles.h"

namespace meshtrain::models::deepseek_v3 {

// The narrow projections see only this rank's tokens, so what is all-gathered is the latent.
parallel::Plan plan(const ModelSizes& sizes) {
  parallel::Plan attention;
  if (sizes.q_lora_rank > 0) {
    attention.emplace_back("wq_a", parallel::sequence_parallel());
    attention.emplace_back("q_norm", parallel::sequence_parallel());
  }
  attention.emplace_back(sizes.q_lora_rank > 0 ? "wq_b" : "wq", parallel::colwise());
  attention.emplace_back("wkv_a", parallel::sequence_parallel());
  attention.emplace_back("kv_norm", parallel::sequence_parallel());
  attention.emplace_back("wkv_b", parallel::colwise());
  attention.emplace_back("heads", [](nn::Module& module, const parallel::TensorParallel& parallel) {
    dynamic_cast<LatentHeads&>(module).set_token_exchange(parallel.tokens);
  });
  attention.emplace_back("core", parallel::split_heads());
  attention.emplace_back("wo", parallel::rowwise());
  return common::decoder_plan(sizes, attention);
}

}  // namespace meshtrain::models::deepseek_v3
