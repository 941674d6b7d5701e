#pragma once

#include <cstdint>

#include "kernels/declare.h"

namespace meshtrain::kernels {

/// [batch, seq, heads, head_dim] each, with any strides but the last. Keys and values may have
/// fewer heads than the queries, and another length.
struct Qkv {
  at::Tensor q;
  at::Tensor k;
  at::Tensor v;
};

/// Query head `h` reads key-value head `(first + h) / size`. `first` is not zero where tensor
/// parallelism has cut a group in two.
struct HeadGroups {
  int64_t size = 1;
  int64_t first = 0;

  [[nodiscard]] int64_t kv_head_of(int64_t head) const { return (first + head) / size; }
  /// The same for each head of the queries, on their device.
  [[nodiscard]] at::Tensor kv_heads_of(const at::Tensor& q) const;
};

/// A query sees the keys of its document at its position or before. All tensors are int64 and on
/// the host, and along the keys neither positions nor documents may decrease.
struct AttentionMask {
  at::Tensor query_positions;  ///< [queries]
  at::Tensor key_positions;    ///< [keys]
  at::Tensor query_documents;  ///< [batch, queries]; undefined if a sample is one document
  at::Tensor key_documents;    ///< [batch, keys]
};

struct AttentionOutput {
  at::Tensor out;          ///< contiguous, shaped like the queries; 0 where a query sees no key
  at::Tensor log_sum_exp;  ///< float32 [batch, heads, queries]; -inf where a query sees no key
};

MESHTRAIN_KERNEL(AttentionOutput, attention_forward, const Qkv& inputs, const AttentionMask& mask,
                 HeadGroups groups);

/// Overwrites `gradients`. `output` may cover more keys than `inputs` holds: the result is then
/// these keys' share of the gradient.
MESHTRAIN_KERNEL(void, attention_backward, const Qkv& gradients, const at::Tensor& grad_out,
                 const Qkv& inputs, const AttentionOutput& output, const AttentionMask& mask,
                 HeadGroups groups);

}  // namespace meshtrain::kernels
