#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>

namespace meshtrain::nn {

/// The keys and values of the tokens that generation has seen, by the name of their leaf.
using KeyValueCache = std::map<std::string, std::pair<at::Tensor, at::Tensor>>;

/// A target that adds nothing to the loss. Only a pass without gradients may have it.
constexpr int64_t kNoTarget = -1;

/// All tensors are int64. Positions and documents decide which kernels run, so they stay on the
/// host.
struct MicroBatch {
  at::Tensor tokens;   ///< [batch, seq]
  at::Tensor targets;  ///< [batch, seq]; if undefined, the head returns logits instead of a loss
  /// [seq]: each column's place in the sample. Context parallelism leaves gaps.
  at::Tensor positions;
  /// [batch, whole sample], never decreasing. If defined, attention stays inside each document.
  at::Tensor documents;
  KeyValueCache* cache = nullptr;
  /// The tokens that the head takes at a time, at the least. Each chunk reads and writes the whole
  /// weight gradient, which fewer would not repay.
  int64_t head_chunk = 512;
};

}  // namespace meshtrain::nn
