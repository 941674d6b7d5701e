#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace meshtrain::models {

/// What Hugging Face calls a tensor. A block's tensor is listed without its "layers.N.".
struct HfName {
  std::string ours;
  std::string theirs;
  /// Whether RoPE rotates its rows. We pair neighbours in a head; Hugging Face pairs its two
  /// halves.
  bool rotary = false;
};

/// For each of our rows of a rotary weight, Hugging Face's. It maps rows of the whole tensor, since
/// a shard may begin in the middle of a head.
at::Tensor hf_rotary_rows(int64_t rows, int64_t head_dim);

}  // namespace meshtrain::models
