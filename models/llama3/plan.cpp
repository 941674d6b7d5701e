#include "models/common/plan.h"

#include "models/llama3/family.h"
#include "models/llama3/model.h"
#include "parallel/tensor/styles.h"

namespace meshtrain::models::llama3 {

parallel::Plan plan(const ModelSizes& sizes) {
  return common::decoder_plan(sizes, {{"wq", parallel::colwise()},
                                      {"wk", parallel::key_value_heads(heads_of(sizes))},
                                      {"wv", parallel::key_value_heads(heads_of(sizes))},
                                      {"core", parallel::split_heads()},
                                      {"wo", parallel::rowwise()}});
}

}  // namespace meshtrain::models::llama3
