#include "models/llama3/family.h"
#include "models/qwen3/family.h"
#include "parallel/tensor/styles.h"

namespace meshtrain::models::qwen3 {

parallel::Plan plan(const ModelSizes& sizes) {
  parallel::Plan table = llama3::plan(sizes);
  table.emplace_back("layers.*.attention.q_norm", parallel::sequence_parallel());
  table.emplace_back("layers.*.attention.k_norm", parallel::sequence_parallel());
  return table;
}

}  // namespace meshtrain::models::qwen3
