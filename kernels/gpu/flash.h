#pragma once

#include "kernels/attention.h"

// One call of LibTorch's fused attention, which knows less of masks than AttentionMask says.
namespace meshtrain::kernels::gpu {

struct FlashMask {
  /// The last query sees the last key, and each one before it one key fewer. Otherwise all see all.
  bool causal = false;
  /// If these are not empty, the tokens of all samples form one list, which they cut into
  /// documents. Each has the start of every document, and then the end. A document may be empty.
  std::vector<int32_t> query_starts;
  std::vector<int32_t> key_starts;
};

/// Whether the library has a kernel for such queries.
bool has_flash_kernel(const at::Tensor& q);
/// Whether such a call goes to cuDNN, which on an H100 is far faster than FlashAttention-2.
bool suits_cudnn(const Qkv& inputs, const FlashMask& mask);

// The query heads are a multiple of the key-value heads. On the host, the references stand in.

AttentionOutput flash_forward(const Qkv& inputs, const FlashMask& mask);
Qkv flash_backward(const at::Tensor& grad_out, const Qkv& inputs, const AttentionOutput& output,
                   const FlashMask& mask);

}  // namespace meshtrain::kernels::gpu
