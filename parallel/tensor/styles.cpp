#include "parallel/tensor/styles.h"

#include <ATen/ops/stack.h>

#include <algorithm>

#include "diagnostics/error.h"
#include "kernels/cross_entropy.h"
#include "nn/delta_core.h"
#include "nn/embedding.h"
#include "nn/linear.h"
#include "nn/lm_head.h"
#include "nn/rms_norm.h"

namespace meshtrain::parallel {
namespace {

template <class Leaf>
Style style_for(const char* kind, std::function<void(Leaf&, TensorParallel&)> apply) {
  return [kind, apply = std::move(apply)](nn::Module& module, TensorParallel& parallel) {
    auto* leaf = dynamic_cast<Leaf*>(&module);
    if (leaf == nullptr) throw Error("the plan's style for ", module.name(), " needs ", kind);
    apply(*leaf, parallel);
  };
}

/// An Embedding and an LmHead read the micro-batch's tokens or targets themselves, and take them to
/// be those of all tensor-parallel ranks.
void refuse_vocabulary_layers(nn::Module& module) {
  for (const nn::Module* inner : module.modules()) {
    const bool is_head = dynamic_cast<const nn::LmHead*>(inner) != nullptr;
    if (!is_head && dynamic_cast<const nn::Embedding*>(inner) == nullptr) continue;
    throw Error("the plan must split ", inner->name(), " over tp, with ",
                is_head ? "vocabulary_parallel_loss" : "vocabulary_parallel_embedding");
  }
}

/// Layers on one mesh share an exchange, so that they can run together.
nn::ExchangeSlot exchange_for(TensorParallel& parallel) {
  auto& known = parallel.other_exchanges;
  const auto found =
      std::ranges::find(known, parallel.mesh, [](const auto& one) { return one.first; });
  if (found != known.end()) return found->second;
  return known
      .emplace_back(parallel.mesh,
                    sequence_parallel_exchange(parallel.group, parallel.options.traffic))
      .second;
}

/// Each rank has the gradient of only its own tokens, or of its own heads.
void replicate_bias(const nn::Linear& linear, TensorParallel& parallel) {
  if (linear.bias() == nullptr) return;
  parallel.place(*linear.bias(), Replicate{}, /*partial_gradient=*/true);
}

int64_t heads_per_rank(const nn::AttentionCore::Heads& heads, const Group& group) {
  if (heads.query % group.size() != 0) {
    throw Error(heads.query, " heads cannot be split over ", group.size(), " ranks");
  }
  return heads.query / group.size();
}

/// Returns the features of the keys or values that this rank's query heads read.
nn::Range key_value_features(const nn::AttentionCore::Heads& heads, const Group& group) {
  const kernels::HeadGroups groups{.size = heads.query / heads.key_value};
  const int64_t local = heads_per_rank(heads, group);
  const int64_t first = groups.kv_head_of(local * group.rank());
  const int64_t last = groups.kv_head_of((local * (group.rank() + 1)) - 1);
  return {.first = first * heads.dim, .count = (last - first + 1) * heads.dim};
}

at::Tensor gather_columns(const Group& group, const at::Tensor& local, int64_t widest,
                          int64_t total) {
  const at::Tensor padded = local.new_zeros({local.size(0), widest});
  padded.narrow(1, 0, local.size(1)).copy_(local);
  return group.stack(padded).transpose(0, 1).contiguous().flatten(1).narrow(1, 0, total);
}

at::Tensor combine_statistics(const Group& group, const at::Tensor& local) {
  const std::vector<at::Tensor> all = group.stack(local).unbind(2);
  return at::stack({all[0].logsumexp(0), all[1].sum(0)}, 1);
}

Shard split_along(int dim, const TensorParallel& parallel) {
  return {.dim = dim, .pieces = std::max(parallel.options.pieces, 1)};
}

/// Returns a split of the weight that cuts none of the `heads` along `dim`. 0 is any split.
Shard split_between(int64_t heads, const nn::Parameter& weight, int dim,
                    const TensorParallel& parallel) {
  const int ranks = parallel.group.size();
  if (heads % ranks == 0) return split_along(dim, parallel);
  return {.dim = dim, .pieces = ranks * static_cast<int>(weight.shape()[dim] / heads)};
}

/// Splits a projection's weight, and returns this rank's part. A factor that lacks that dimension
/// is replicated, and each rank has one term of its gradient.
Box split_factors(const nn::ProjectionSlot& slot, Shard split, TensorParallel& parallel) {
  for (const nn::Factor& factor : slot.factors()) {
    if (factor.shares(split.dim)) {
      parallel.place(*factor.parameter, split);
    } else {
      parallel.place(*factor.parameter, Replicate{}, /*partial_gradient=*/true);
    }
  }
  return parallel.layouts.at(&slot.weight()).spec.box_of(parallel.rank);
}

nn::Pieces local_pieces(const nn::Parameter& weight, int dim, const TensorParallel& parallel) {
  if (parallel.options.pieces == 0) return {};
  return {.count = parallel.options.pieces / parallel.group.size(),
          .length = (weight.shape()[dim] + parallel.options.pieces - 1) / parallel.options.pieces};
}

/// The `cross_entropy_statistics` of each piece of these logits, as [pieces, rows, 2].
at::Tensor statistics_by_piece(const at::Tensor& logits, const at::Tensor& targets,
                               int64_t first_id, const nn::Pieces& pieces) {
  nn::Tensors all;
  for (int64_t i = 0; i < pieces.count; ++i) {
    all.push_back(kernels::cross_entropy_statistics(pieces.of(logits, 1, i), targets,
                                                    first_id + (i * pieces.length)));
  }
  return at::stack(all);
}

// Unlike ATen's log-sum-exp, our kernel adds in an order that the number of rows cannot change. At
// most one piece has a target's logit.
at::Tensor combine_pieces(const at::Tensor& by_piece, const at::Tensor& targets) {
  const nn::Tensors all = by_piece.unbind(2);
  const at::Tensor full = kernels::cross_entropy_statistics(all[0].t().contiguous(), targets, 0);
  full.select(1, 1).copy_(all[1].sum(0));
  return full;
}

/// Fills in the strategy's `statistics` from the rest of it.
void set_statistics(nn::LmHead::Strategy& strategy, const nn::Pieces& pieces, const Group& group,
                    bool loss_parallel) {
  strategy.statistics = [first_id = strategy.first_id, gather_logits = strategy.gather_logits,
                         pieces, group,
                         loss_parallel](const at::Tensor& logits, const at::Tensor& targets) {
    if (pieces.count == 0) {
      if (!loss_parallel)
        return kernels::cross_entropy_statistics(gather_logits(logits), targets, 0);
      return combine_statistics(group,
                                kernels::cross_entropy_statistics(logits, targets, first_id));
    }
    const nn::Pieces all{.count = pieces.count * group.size(), .length = pieces.length};
    return combine_pieces(
        loss_parallel || group.size() == 1
            ? group.stack(statistics_by_piece(logits, targets, first_id, pieces)).flatten(0, 1)
            : statistics_by_piece(gather_logits(logits), targets, 0, all),
        targets);
  };
}

}  // namespace

Style colwise() { return colwise_by_heads(0); }
Style rowwise() { return rowwise_by_heads(0); }

Style colwise_by_heads(int64_t heads) {
  return style_for<nn::Linear>("a Linear", [heads](nn::Linear& linear, TensorParallel& parallel) {
    const Shard split = split_between(heads, linear.weight(), 0, parallel);
    split_factors(linear.projection(), split, parallel);
    if (linear.bias() != nullptr) parallel.place(*linear.bias(), split);
    linear.set_strategy({.input = parallel.tokens});
    linear.projection().set_split({.out_pieces = local_pieces(linear.weight(), 0, parallel)});
  });
}

Style rowwise_by_heads(int64_t heads) {
  return style_for<nn::Linear>("a Linear", [heads](nn::Linear& linear, TensorParallel& parallel) {
    split_factors(linear.projection(), split_between(heads, linear.weight(), 1, parallel),
                  parallel);
    replicate_bias(linear, parallel);
    linear.set_strategy({.output = parallel.tokens});
    linear.projection().set_split({.in_pieces = local_pieces(linear.weight(), 1, parallel)});
  });
}

Style split_delta_heads() {
  return style_for<nn::DeltaCore>("a DeltaCore", [](nn::DeltaCore& core, TensorParallel& parallel) {
    sequence_parallel()(core, parallel);
    const Box held =
        DTensorSpec(parallel.mesh, {Shard{.dim = 0}}, {core.heads().key}).box_of(parallel.rank);
    core.set_key_heads({.first = held.offset[0], .count = held.size[0]});
  });
}

Style key_value_heads(nn::AttentionCore::Heads heads) {
  return style_for<nn::Linear>("a Linear", [heads](nn::Linear& linear, TensorParallel& parallel) {
    if (heads.key_value % parallel.group.size() == 0) {
      colwise()(linear, parallel);
      return;
    }
    sequence_parallel()(linear, parallel);
    linear.set_strategy({.input = parallel.tokens});
    linear.projection().set_split({.rows = key_value_features(heads, parallel.group)});
  });
}

Style split_heads() {
  return style_for<nn::AttentionCore>(
      "an AttentionCore", [](nn::AttentionCore& core, TensorParallel& parallel) {
        core.set_first_head(heads_per_rank(core.heads(), parallel.group) * parallel.group.rank());
        for (const nn::Parameter* of_heads : core.parameters()) parallel.place(*of_heads, Shard{0});
      });
}

Style norm_across_heads(nn::AttentionCore::Heads heads) {
  return style_for<nn::RMSNorm>("an RMSNorm", [heads](nn::RMSNorm& norm, TensorParallel& parallel) {
    sequence_parallel()(norm, parallel);
    const Group group = parallel.group;
    if (group.size() == 1) return;
    const int64_t first_head = heads_per_rank(heads, group) * group.rank();
    const bool begins_a_group = first_head % (heads.query / heads.key_value) == 0;
    norm.set_feature_split(
        {.held = key_value_features(heads, group),
         .repeated = begins_a_group ? 0 : heads.dim,
         .all_reduce = [group](const at::Tensor& sums) { group.all_reduce(sums)(); }});
  });
}

Style sequence_parallel() {
  return [](nn::Module& module, TensorParallel& parallel) {
    if (parallel.group.size() > 1) refuse_vocabulary_layers(module);
    for (const nn::Parameter* parameter : module.parameters()) {
      parallel.place(*parameter, Replicate{}, /*partial_gradient=*/true);
    }
    // A Linear's bias is a parameter of its parent.
    if (const auto* linear = dynamic_cast<nn::Linear*>(&module)) replicate_bias(*linear, parallel);
  };
}

Style vocabulary_parallel_embedding() {
  return style_for<nn::Embedding>(
      "an Embedding", [](nn::Embedding& embedding, TensorParallel& parallel) {
        const Box local = parallel.place(embedding.weight(), split_along(0, parallel));
        embedding.set_strategy({.output = parallel.tokens, .first_id = local.offset[0]});
      });
}

Style vocabulary_parallel_loss() {
  return style_for<nn::LmHead>("an LmHead", [](nn::LmHead& head, TensorParallel& parallel) {
    const int64_t first_id =
        split_factors(head.projection(), split_along(0, parallel), parallel).offset[0];
    const Group group = parallel.group;
    if (group.size() == 1 && parallel.options.pieces == 0) return;
    const int64_t vocab_size = head.weight().shape()[0];
    const DTensorSpec& spec = parallel.layouts.at(&head.weight()).spec;
    const int64_t widest = spec.box_of(parallel.mesh.ranks_with(parallel.rank).front()).size[0];
    const auto gather_logits = [=](const at::Tensor& logits) {
      return gather_columns(group, logits, widest, vocab_size);
    };
    nn::LmHead::Strategy strategy{.input = parallel.tokens,
                                  .first_id = first_id,
                                  .gather_logits = gather_logits,
                                  .widest_part = widest};
    const nn::Pieces pieces = local_pieces(head.weight(), 0, parallel);
    head.projection().set_split({.out_pieces = pieces});
    set_statistics(strategy, pieces, group, parallel.loss_parallel);
    head.set_strategy(std::move(strategy));
  });
}

Style on_axes(AxisRoles roles, Style style) {
  return [roles = std::move(roles), style = std::move(style)](nn::Module& module,
                                                              TensorParallel& parallel) {
    const DeviceMesh& any = parallel.mesh;
    Layouts placed = std::exchange(parallel.layouts, {});  // so that it is not copied
    TensorParallel local = parallel;
    local.layouts = std::move(placed);
    local.mesh = any.over_root_axes(roles.split, "split");
    local.group = group_of(*parallel.world, local.mesh, "tp");
    if (local.mesh.ranks_with(local.rank) != any.ranks_with(local.rank))
      refuse_vocabulary_layers(module);
    local.tokens = exchange_for(local);
    local.data_mesh = any.over_root_axes(roles.replicate, "replicate")
                          .then(any.over_root_axes(roles.shard, "shard"));
    style(module, local);
    parallel.layouts = std::move(local.layouts);
    parallel.other_exchanges = std::move(local.other_exchanges);
  };
}

}  // namespace meshtrain::parallel
