#include "kernels/gpu/flash.h"

#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "device/transfer.h"
#include "kernels/detail/fallbacks.h"
#include "kernels/dispatch.h"
#include "kernels/gpu/detail/selector.h"

namespace meshtrain::kernels::gpu {
namespace {

bool has_documents(const FlashMask& mask) { return !mask.query_starts.empty(); }

void note_why_not_cudnn(const Qkv& inputs, const FlashMask& mask) {
  if (mask.window > 0) {
    note_fallback(
        "attention takes FlashAttention-2, not cuDNN, because PyTorch offers cuDNN no sliding "
        "windows. A seq_len of at most model.sliding_window avoids that");
  } else if (has_documents(mask)) {
    note_fallback(
        "attention takes FlashAttention-2, not cuDNN, because PyTorch offers cuDNN no document "
        "masks. model.document_mask = false avoids that");
  } else if (variant_for(Operation::kCudnnAttention, inputs.q) != Variant::kGpu) {
    note_fallback(
        "attention takes FlashAttention-2, because cuDNN is turned off: by debug.deterministic, "
        "or after it failed its check");
  } else {
    note_fallback(
        "attention takes FlashAttention-2, because this version of cuDNN is not offered, or not "
        "safe, for its shapes on this GPU. A model.head_dim of at most 128, and a seq_len that is "
        "a "
        "multiple of 256 times cp, may avoid that");
  }
}

/// Uploads the documents' offsets (cu_seqlens). Returns an undefined tensor if there are none.
at::Tensor starts_on_gpu(const std::vector<int32_t>& starts, const at::Tensor& like) {
  if (starts.empty()) return {};
  const at::Tensor host = at::empty({std::ssize(starts)}, at::kInt);
  std::ranges::copy(starts, host.data_ptr<int32_t>());
  return device::upload(host, like.device());
}

int64_t longest(const std::vector<int32_t>& starts, const at::Tensor& tokens) {
  // At least 2: with max_seqlen = 1, FlashAttention assumes that every document has one query.
  int64_t most = starts.empty() ? tokens.size(1) : 2;
  for (size_t i = 1; i < starts.size(); ++i)
    most = std::max<int64_t>(most, starts[i] - starts[i - 1]);
  return most;
}

/// With documents, flattens to FlashAttention's variable-length layout, [tokens, heads, head_dim].
at::Tensor as_listed(const at::Tensor& tokens, const FlashMask& mask) {
  return has_documents(mask) ? tokens.flatten(0, 1) : tokens;
}

std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

/// FlashAttention counts the keys that a query sees to the left and to the right of its own.
struct WindowSizes {
  explicit WindowSizes(const FlashMask& mask) {
    if (mask.window == 0) return;
    left = mask.window - 1;
    right = 0;
  }

  std::optional<int64_t> left;
  std::optional<int64_t> right;
};

/// Converts a FlashMask for the reference kernels. With documents, the batch is one long sample.
AttentionMask spelled_out(const Qkv& inputs, const FlashMask& mask) {
  const auto starts_or_whole = [](const std::vector<int32_t>& starts, const at::Tensor& tokens) {
    return starts.empty() ? std::vector<int32_t>{0, static_cast<int32_t>(tokens.size(1))} : starts;
  };
  const std::vector<int32_t> queries = starts_or_whole(mask.query_starts, inputs.q);
  const std::vector<int32_t> keys = starts_or_whole(mask.key_starts, inputs.k);
  // Positions count back from the document's end.
  const auto label = [](const std::vector<int32_t>& starts, int64_t step) {
    const at::Tensor labels = at::empty({2, starts.back()}, at::kLong);
    auto rows = labels.accessor<int64_t, 2>();
    for (int64_t document = 0; document + 1 < std::ssize(starts); ++document) {
      for (int64_t i = starts[document]; i < starts[document + 1]; ++i) {
        rows[0][i] = step * (i - starts[document + 1]);
        rows[1][i] = document;
      }
    }
    return labels;
  };
  const at::Tensor of_queries = label(queries, mask.causal ? 1 : 0);
  const at::Tensor of_keys = label(keys, 1);
  return {of_queries[0], of_keys[0], of_queries.slice(0, 1), of_keys.slice(0, 1), mask.window};
}

Qkv as_one_sample(const Qkv& inputs) {
  const auto join = [](const at::Tensor& tokens) { return tokens.flatten(0, 1).unsqueeze(0); };
  return {.q = join(inputs.q), .k = join(inputs.k), .v = join(inputs.v)};
}

HeadGroups groups_of(const Qkv& inputs) { return {.size = inputs.q.size(2) / inputs.k.size(2)}; }

AttentionOutput forward_as_listed(const Qkv& inputs, const FlashMask& mask) {
  const auto& [q, k, v] = inputs;
  if (!q.is_cuda()) {
    return reference::attention_forward(has_documents(mask) ? as_one_sample(inputs) : inputs,
                                        spelled_out(inputs, mask), groups_of(inputs));
  }
  if (suits_cudnn(inputs, mask)) {
    const auto result = at::_scaled_dot_product_cudnn_attention(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), /*attn_bias=*/std::nullopt,
        /*compute_log_sumexp=*/true, /*dropout_p=*/0, mask.causal);
    return {.out = std::get<0>(result).transpose(1, 2), .log_sum_exp = std::get<1>(result)};
  }
  note_why_not_cudnn(inputs, mask);
  const WindowSizes window(mask);
  const auto result = at::_flash_attention_forward(
      as_listed(q, mask), as_listed(k, mask), as_listed(v, mask),
      if_defined(starts_on_gpu(mask.query_starts, q)),
      if_defined(starts_on_gpu(mask.key_starts, q)), longest(mask.query_starts, q),
      longest(mask.key_starts, k), /*dropout_p=*/0, mask.causal,
      /*return_debug_mask=*/false, /*scale=*/std::nullopt, window.left, window.right);
  // The library's log-sum-exp is +inf where a query sees no key.
  const at::Tensor& sums = std::get<1>(result);
  return {.out = std::get<0>(result), .log_sum_exp = sums.masked_fill(sums.isposinf(), -INFINITY)};
}

Qkv backward_as_listed(const at::Tensor& grad_out, const Qkv& inputs, const AttentionOutput& output,
                       const FlashMask& mask) {
  const auto& [q, k, v] = inputs;
  if (!q.is_cuda()) {
    const Qkv listed = has_documents(mask) ? as_one_sample(inputs) : inputs;
    const Qkv gradients{listed.q.clone(), listed.k.clone(), listed.v.clone()};
    reference::attention_backward(gradients, grad_out.reshape(listed.q.sizes()), listed,
                                  {output.out.reshape(listed.q.sizes()), output.log_sum_exp},
                                  spelled_out(inputs, mask), groups_of(inputs));
    return gradients;
  }
  // Without dropout, the generator's state is never read.
  if (suits_cudnn(inputs, mask)) {
    const at::Tensor state = q.new_empty({}, at::kLong);
    const auto [grad_q, grad_k, grad_v] = at::_scaled_dot_product_cudnn_attention_backward(
        grad_out.contiguous().transpose(1, 2), q.transpose(1, 2), k.transpose(1, 2),
        v.transpose(1, 2), output.out.contiguous().transpose(1, 2), output.log_sum_exp.unsqueeze(3),
        state, state,
        /*attn_bias=*/{}, /*cum_seq_q=*/{}, /*cum_seq_k=*/{}, q.size(1), k.size(1),
        /*dropout_p=*/0, mask.causal);
    return {grad_q.transpose(1, 2), grad_k.transpose(1, 2), grad_v.transpose(1, 2)};
  }
  const at::Tensor state = q.new_empty({2}, at::kUInt64);
  const WindowSizes window(mask);
  const auto [grad_q, grad_k, grad_v] = at::_flash_attention_backward(
      as_listed(grad_out, mask), as_listed(q, mask), as_listed(k, mask), as_listed(v, mask),
      as_listed(output.out, mask), output.log_sum_exp, starts_on_gpu(mask.query_starts, q),
      starts_on_gpu(mask.key_starts, q), longest(mask.query_starts, q), longest(mask.key_starts, k),
      /*dropout_p=*/0, mask.causal, state, state, /*scale=*/std::nullopt, window.left,
      window.right);
  return {grad_q, grad_k, grad_v};
}

/// Consecutive documents of a batch that is flattened to one sample.
struct Documents {
  Documents(const FlashMask& all, size_t first, size_t end)
      : mask{.causal = all.causal, .window = all.window},
        first_query(all.query_starts[first]),
        first_key(all.key_starts[first]) {
    for (size_t i = first; i <= end; ++i) {
      mask.query_starts.push_back(all.query_starts[i] - first_query);
      mask.key_starts.push_back(all.key_starts[i] - first_key);
    }
  }

  [[nodiscard]] at::Tensor queries_of(const at::Tensor& tokens, int64_t dim = 1) const {
    return tokens.narrow(dim, first_query, mask.query_starts.back());
  }
  [[nodiscard]] Qkv of(const Qkv& all) const {
    return {.q = queries_of(all.q),
            .k = all.k.narrow(1, first_key, mask.key_starts.back()),
            .v = all.v.narrow(1, first_key, mask.key_starts.back())};
  }

  FlashMask mask;
  int32_t first_query;
  int32_t first_key;
};

/// Returns the calls that so many documents need, without those that have no query or no key.
/// Returns nullopt if one call can take them all.
std::optional<std::vector<Documents>> split_documents(const FlashMask& mask) {
  if (!has_documents(mask)) return std::nullopt;
  const size_t count = mask.query_starts.size() - 1;
  const size_t most = most_documents_per_call(mask.query_starts.back());
  if (count <= most) return std::nullopt;
  std::vector<Documents> calls;
  for (size_t first = 0; first < count; first += most) {
    Documents call(mask, first, std::min(count, first + most));
    if (call.mask.query_starts.back() > 0 && call.mask.key_starts.back() > 0)
      calls.push_back(std::move(call));
  }
  return calls;
}

AttentionOutput forward_in_calls(const Qkv& inputs, const FlashMask& mask) {
  const auto calls = split_documents(mask);
  if (!calls) return forward_as_listed(inputs, mask);
  const Qkv joined = as_one_sample(inputs);
  const at::Tensor& q = joined.q;
  AttentionOutput output{
      .out = q.new_zeros(q.sizes()),
      .log_sum_exp = q.new_full({1, q.size(2), q.size(1)}, -INFINITY, at::kFloat)};
  for (const Documents& call : *calls) {
    const auto [out, sums] = forward_as_listed(call.of(joined), call.mask);
    call.queries_of(output.out).copy_(out);
    call.queries_of(output.log_sum_exp, 2).copy_(sums);
  }
  return output;
}

Qkv backward_in_calls(const at::Tensor& grad_out, const Qkv& inputs, const AttentionOutput& output,
                      const FlashMask& mask) {
  const auto calls = split_documents(mask);
  if (!calls) return backward_as_listed(grad_out, inputs, output, mask);
  const Qkv joined = as_one_sample(inputs);
  const auto zeros = [](const at::Tensor& like) { return like.new_zeros(like.sizes()); };
  Qkv gradients{zeros(joined.q), zeros(joined.k), zeros(joined.v)};
  const at::Tensor grads = grad_out.reshape(joined.q.sizes());
  const at::Tensor out = output.out.reshape(joined.q.sizes());
  for (const Documents& call : *calls) {
    const Qkv part = backward_as_listed(
        call.queries_of(grads), call.of(joined),
        {call.queries_of(out), call.queries_of(output.log_sum_exp, -1).contiguous()}, call.mask);
    const Qkv place = call.of(gradients);
    place.q.copy_(part.q);
    place.k.copy_(part.k);
    place.v.copy_(part.v);
  }
  return gradients;
}

}  // namespace

int64_t most_documents_per_call(int64_t queries) {
  constexpr int64_t kPaddingOfEach = 128;
  constexpr int64_t kAlwaysAffordable = 64;
  constexpr int64_t kLargestGrid = 65535;
  return std::clamp(queries / kPaddingOfEach, kAlwaysAffordable, kLargestGrid);
}

bool has_flash_kernel(const at::Tensor& q) {
  return !q.is_cuda() || (q.size(3) % 8 == 0 && pytorch_offers_flash({.q = q, .k = q, .v = q}));
}

bool suits_cudnn(const Qkv& inputs, const FlashMask& mask) {
  const at::Tensor& q = inputs.q;
  const int64_t keys = inputs.k.size(1);
  // cuDNN's causal mask is top-left aligned and ours bottom-right, so they agree only when square.
  // Without that mask, its backward on an H100 may give the padding of the last tile of keys a
  // score of 0, which turns into NaN where a query's real scores are low (PyTorch issue 196678).
  constexpr int64_t kKeyTile = 128;
  const bool is_safe = mask.causal ? q.size(1) == keys : keys % kKeyTile == 0;
  return variant_for(Operation::kCudnnAttention, q) == Variant::kGpu && !has_documents(mask) &&
         mask.window == 0 && is_safe && (!q.is_cuda() || pytorch_offers_cudnn(inputs, mask.causal));
}

std::string kernel_name(Operation operation, const at::Tensor& heads) {
  const bool has_flash = has_flash_kernel(heads);
  if (operation == Operation::kMatmul) return "cuBLASLt";
  if (operation == Operation::kGroupedMatmul) return "CUTLASS where PyTorch has it, or cuBLASLt";
  if (operation == Operation::kDeltaRule) return "batched products in LibTorch";
  if (operation == Operation::kAttention) return has_flash ? "FlashAttention-2" : "the reference";
  if (operation != Operation::kCudnnAttention) return "ours, CUDA";
  return has_flash && suits_cudnn({heads, heads, heads}, {.causal = true})
             ? "cuDNN, unless there are document masks"
             : "not offered by PyTorch here";
}

// With documents, the library's log-sum-exp is [heads, tokens].
AttentionOutput flash_forward(const Qkv& inputs, const FlashMask& mask) {
  const at::Tensor& q = inputs.q;
  const auto [out, sums] = forward_in_calls(inputs, mask);
  return {.out = out.reshape(q.sizes()),
          .log_sum_exp = has_documents(mask)
                             ? sums.reshape({q.size(2), q.size(0), q.size(1)}).transpose(0, 1)
                             : sums.reshape({q.size(0), q.size(2), q.size(1)})};
}

Qkv flash_backward(const at::Tensor& grad_out, const Qkv& inputs, const AttentionOutput& output,
                   const FlashMask& mask) {
  const at::Tensor& sums = output.log_sum_exp;
  const at::Tensor listed = has_documents(mask) ? sums.transpose(0, 1).flatten(1) : sums;
  const auto [q, k, v] =
      backward_in_calls(grad_out, inputs, {output.out, listed.contiguous()}, mask);
  return {q.reshape(inputs.q.sizes()), k.reshape(inputs.k.sizes()), v.reshape(inputs.v.sizes())};
}

}  // namespace meshtrain::kernels::gpu
