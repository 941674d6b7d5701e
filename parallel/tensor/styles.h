#pragma once

#include "nn/attention_core.h"
#include "parallel/tensor/plan.h"

// Tensor parallelism as in Megatron-LM (Shoeybi et al. 2019), with sequence parallelism
// (Korthikanti et al. 2022): between layers each rank holds its share of the tokens. A style places
// the factors that a layer's projection has added, too.
namespace meshtrain::parallel {

/// A column-parallel Linear. It all-gathers the tokens, and gives this rank's share of the
/// features.
Style colwise();
/// A row-parallel Linear. It takes this rank's share of the features, and reduce-scatters the
/// tokens.
Style rowwise();
/// A key or value projection. It is `colwise` where the ranks divide the key-value heads. Otherwise
/// all ranks hold the whole weight, and each uses the rows that its query heads need.
Style key_value_heads(nn::AttentionCore::Heads heads);
/// An AttentionCore between such projections.
Style split_heads();
/// An RMSNorm over all heads of such a projection. For the queries, give as many key-value heads as
/// query heads.
Style norm_across_heads(nn::AttentionCore::Heads heads);
/// Like `colwise`, for features that belong to `heads` equal heads, which stay whole. Where the
/// ranks do not divide those, the last ranks get fewer, or none.
Style colwise_by_heads(int64_t heads);
/// The `rowwise` that goes with it.
Style rowwise_by_heads(int64_t heads);
/// A DeltaCore between such projections, which are split by its heads of keys.
Style split_delta_heads();
/// Any module, but an Embedding or LmHead, whose whole weights see only this rank's tokens, or only
/// its heads. Their gradients are all-reduced.
Style sequence_parallel();
/// An Embedding whose rows are split over the ranks.
Style vocabulary_parallel_embedding();
/// An LmHead whose rows are split. The ranks all-gather each token's log-sum-exp and target logit,
/// in place of the logits.
Style vocabulary_parallel_loss();

/// A role for each axis of the run's mesh but the pipeline's. In `meshtrain train` those are
/// dp_replicate, dp_shard, cp and tp.
struct AxisRoles {
  std::vector<std::string> replicate;  ///< these ranks all-reduce the gradient
  std::vector<std::string> shard;      ///< FSDP shards over these
  std::vector<std::string> split;      ///< the style splits over these, as it would over tp
};

/// Applies `style` on other meshes than the rest of the unit has, as experts need. A `colwise`
/// layer and the `rowwise` one after it take the same roles.
Style on_axes(AxisRoles roles, Style style);

}  // namespace meshtrain::parallel
