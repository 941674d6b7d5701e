#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

namespace meshtrain::models {

/// What Hugging Face calls a tensor. A block's tensor is listed without its "layers.N.".
struct HfName {
  /// Whether ours is a stack of experts, of which they store each on its own.
  [[nodiscard]] bool is_stack() const { return theirs.find('*') != std::string::npos; }
  [[nodiscard]] std::string of_expert(int64_t expert) const {
    return std::string(theirs).replace(theirs.find('*'), 1, std::to_string(expert));
  }

  std::string ours;
  std::string theirs;  ///< with a * for the number of an expert
  /// Whether RoPE rotates its rows. We pair neighbours in a head; Hugging Face pairs its two
  /// halves.
  bool rotary = false;
};

/// Those of the router and the experts in most families.
std::vector<HfName> usual_hf_expert_names();

/// For each of our rows of a rotary weight, Hugging Face's. It maps rows of the whole tensor, since
/// a shard may begin in the middle of a head.
at::Tensor hf_rotary_rows(int64_t rows, int64_t head_dim);

}  // namespace meshtrain::models
