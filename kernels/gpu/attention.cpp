// Cuts an AttentionMask into the calls that a flash kernel can make. The mask lies on the host, so
// this never waits for the GPU.

#include <algorithm>
#include <span>

#include "kernels/gpu/flash.h"

namespace meshtrain::kernels::gpu {
namespace {

using Ids = std::span<const int64_t>;

Ids ids_of(const at::Tensor& row) {
  TORCH_CHECK(row.is_cpu() && row.is_contiguous());
  return {row.data_ptr<int64_t>(), static_cast<size_t>(row.numel())};
}

/// Queries at consecutive positions, and the first `keys` keys, which are all that they can see.
struct Run {
  [[nodiscard]] at::Tensor of_queries(const at::Tensor& tokens) const {
    return tokens.narrow(1, first, queries);
  }
  [[nodiscard]] Qkv of(const Qkv& all) const {
    return {.q = of_queries(all.q), .k = all.k.narrow(1, 0, keys), .v = all.v.narrow(1, 0, keys)};
  }
  [[nodiscard]] AttentionOutput of(const AttentionOutput& all) const {
    return {.out = of_queries(all.out), .log_sum_exp = all.log_sum_exp.narrow(2, first, queries)};
  }

  int64_t first;
  int64_t queries;
  int64_t keys;
  FlashMask mask;
};

void list_documents(Run& run, const AttentionMask& mask) {
  std::vector<int32_t>& query_starts = run.mask.query_starts = {0};
  std::vector<int32_t>& key_starts = run.mask.key_starts = {0};
  for (int64_t sample = 0; sample < mask.query_documents.size(0); ++sample) {
    Ids queries = ids_of(mask.query_documents[sample]).subspan(run.first, run.queries);
    Ids keys = ids_of(mask.key_documents[sample]).first(run.keys);
    while (!queries.empty() || !keys.empty()) {
      const int64_t document =
          std::min(queries.empty() ? INT64_MAX : queries[0], keys.empty() ? INT64_MAX : keys[0]);
      const auto take = [&](Ids& ids, std::vector<int32_t>& starts) {
        const auto count = std::ranges::upper_bound(ids, document) - ids.begin();
        starts.push_back(starts.back() + static_cast<int32_t>(count));
        ids = ids.subspan(count);
      };
      take(queries, query_starts);
      take(keys, key_starts);
    }
  }
}

/// Nothing if some run has keys at a part of its positions, which no layout of ours brings about.
std::optional<std::vector<Run>> runs_of(const AttentionMask& mask) {
  const Ids queries = ids_of(mask.query_positions);
  const Ids keys = ids_of(mask.key_positions);
  std::vector<Run> runs;
  for (int64_t first = 0, end = 1; first < std::ssize(queries); first = end++) {
    while (end < std::ssize(queries) && queries[end] == queries[end - 1] + 1) ++end;
    const auto earlier = std::ranges::lower_bound(keys, queries[first]);
    const auto visible = std::ranges::upper_bound(keys, queries[end - 1]);
    const bool causal = visible != earlier;
    if (causal && visible - earlier != end - first) return std::nullopt;
    Run& run = runs.emplace_back(Run{.first = first,
                                     .queries = end - first,
                                     .keys = visible - keys.begin(),
                                     .mask = {.causal = causal}});
    if (mask.query_documents.defined()) list_documents(run, mask);
  }
  return runs;
}

/// Flash kernels take only whole groups. Where tensor parallelism has cut one, each query head gets
/// a copy of its key-value head.
bool has_whole_groups(const Qkv& inputs, HeadGroups groups) {
  const int64_t heads = inputs.q.size(2);
  const int64_t kv_heads = inputs.k.size(2);
  for (int64_t head = 0; head < heads; ++head) {
    if (groups.kv_head_of(head) != head * kv_heads / heads) return false;
  }
  return heads % kv_heads == 0;
}

Qkv with_a_key_head_each(const Qkv& inputs, HeadGroups groups) {
  const at::Tensor heads = groups.kv_heads_of(inputs.q);
  return {
      .q = inputs.q, .k = inputs.k.index_select(2, heads), .v = inputs.v.index_select(2, heads)};
}

}  // namespace

AttentionOutput attention_forward(const Qkv& inputs, const AttentionMask& mask, HeadGroups groups) {
  const auto runs = runs_of(mask);
  if (!runs || !has_flash_kernel(inputs.q))
    return reference::attention_forward(inputs, mask, groups);
  if (!has_whole_groups(inputs, groups)) {
    return gpu::attention_forward(with_a_key_head_each(inputs, groups), mask, {});
  }
  if (runs->size() == 1 && runs->front().keys > 0) {
    const AttentionOutput whole = flash_forward(runs->front().of(inputs), runs->front().mask);
    return {.out = whole.out.contiguous(), .log_sum_exp = whole.log_sum_exp};
  }
  AttentionOutput output = shapes::attention_forward(inputs, mask, groups);
  for (const Run& run : *runs) {
    const AttentionOutput place = run.of(output);
    if (run.keys == 0) {
      place.out.zero_();
      place.log_sum_exp.fill_(-INFINITY);
      continue;
    }
    const AttentionOutput part = flash_forward(run.of(inputs), run.mask);
    place.out.copy_(part.out);
    place.log_sum_exp.copy_(part.log_sum_exp);
  }
  return output;
}

void attention_backward(const Qkv& gradients, const at::Tensor& grad_out, const Qkv& inputs,
                        const AttentionOutput& output, const AttentionMask& mask,
                        HeadGroups groups) {
  const auto runs = runs_of(mask);
  if (!runs || !has_flash_kernel(inputs.q)) {
    reference::attention_backward(gradients, grad_out, inputs, output, mask, groups);
    return;
  }
  if (!has_whole_groups(inputs, groups)) {
    const Qkv copies = with_a_key_head_each(inputs, groups);
    const Qkv shares{gradients.q, copies.k.new_empty(copies.k.sizes()),
                     copies.v.new_empty(copies.v.sizes())};
    gpu::attention_backward(shares, grad_out, copies, output, mask, {});
    const at::Tensor heads = groups.kv_heads_of(inputs.q);
    for (const auto& [sum, share] : {std::pair{gradients.k, shares.k}, {gradients.v, shares.v}}) {
      sum.copy_(sum.new_zeros(sum.sizes(), at::kFloat).index_add_(2, heads, share.to(at::kFloat)));
    }
    return;
  }
  const bool in_one_call = runs->size() == 1 && runs->front().keys == inputs.k.size(1);
  if (!in_one_call) {
    for (const at::Tensor& gradient : {gradients.q, gradients.k, gradients.v}) gradient.zero_();
  }
  for (const Run& run : *runs) {
    if (run.keys == 0) continue;
    const Qkv part =
        flash_backward(run.of_queries(grad_out), run.of(inputs), run.of(output), run.mask);
    const Qkv place = run.of(gradients);
    place.q.copy_(part.q);
    in_one_call ? place.k.copy_(part.k) : place.k.add_(part.k);
    in_one_call ? place.v.copy_(part.v) : place.v.add_(part.v);
  }
}

}  // namespace meshtrain::kernels::gpu
