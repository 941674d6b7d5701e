#include "models/common/plan.h"

#include "models/llama3/family.h"
#include "models/llama3/model.h"
#include "parallel/tensor/styles.h"

namespace meshtrain::models::llama3 {

parallel::Plan plan(const ModelSizes& sizes) {
  parallel::Plan table = common::plan_without_attention(sizes);
  table.emplace_back("layers.*.attention.wq", parallel::colwise());
  table.emplace_back("layers.*.attention.wk", parallel::key_value_heads(heads_of(sizes)));
  table.emplace_back("layers.*.attention.wv", parallel::key_value_heads(heads_of(sizes)));
  table.emplace_back("layers.*.attention.core", parallel::split_heads());
  table.emplace_back("layers.*.attention.wo", parallel::rowwise());
  return table;
}

}  // namespace meshtrain::models::llama3
