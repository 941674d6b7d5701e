#pragma once

#include "nn/attention_core.h"
#include "parallel/tensor/plan.h"

namespace meshtrain::parallel {

/// A Linear that gathers the tokens and gives this rank's share of the features.
Style colwise();
/// A Linear that takes this rank's share of the features, and gives its share of the tokens.
Style rowwise();
/// A key or value projection. It is `colwise` where the ranks divide the key-value heads. Otherwise
/// all ranks hold the whole weight, and each uses the rows that its query heads need.
Style key_value_heads(nn::AttentionCore::Heads heads);
/// An AttentionCore between such projections.
Style split_heads();
/// Any module whose whole weights see only this rank's tokens, or only its heads.
Style sequence_parallel();
Style vocabulary_parallel_embedding();
Style vocabulary_parallel_loss();

}  // namespace meshtrain::parallel
