#include "models/llama3/family.h"
#include "models/llama3/model.h"
#include "parallel/tensor/styles.h"

namespace meshtrain::models::llama3 {

parallel::Plan plan(const ModelSizes& sizes) {
  return {
      {"tok_embeddings", parallel::vocabulary_parallel_embedding()},
      {"layers.*.attention_norm", parallel::sequence_parallel()},
      {"layers.*.attention.wq", parallel::colwise()},
      {"layers.*.attention.wk", parallel::key_value_heads(heads_of(sizes))},
      {"layers.*.attention.wv", parallel::key_value_heads(heads_of(sizes))},
      {"layers.*.attention.core", parallel::split_heads()},
      {"layers.*.attention.wo", parallel::rowwise()},
      {"layers.*.ffn_norm", parallel::sequence_parallel()},
      {"layers.*.feed_forward.w1", parallel::colwise()},
      {"layers.*.feed_forward.w3", parallel::colwise()},
      {"layers.*.feed_forward.w2", parallel::rowwise()},
      {"norm", parallel::sequence_parallel()},
      {"output", parallel::vocabulary_parallel_loss()},
  };
}

}  // namespace meshtrain::models::llama3
