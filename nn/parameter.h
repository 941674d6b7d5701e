#pragma once

#include <optional>

#include "kernels/matmul.h"
#include "nn/variable.h"

namespace meshtrain::nn {

/// A weight tensor. FSDP lends it a value and a gradient while its unit runs. Leaves ask for both
/// again in backward, so nothing that they save aliases a weight.
class Parameter : public Variable {
 public:
  struct GradientTarget {
    at::Tensor tensor;
    kernels::Write write;
  };

  using Variable::Variable;

  // Call these two before the model is sharded.

  /// A frozen parameter is sharded and saved, but has no gradient and no optimizer state.
  void freeze() { frozen_ = true; }
  /// Gathers it in float32 under mixed precision too, as routers need.
  void keep_in_float32() { float32_ = true; }

  /// For a weight of which a token uses only that many elements, such as a stack of experts.
  void set_active_numel(int64_t count) { active_numel_ = count; }
  [[nodiscard]] int64_t active_numel() const { return active_numel_.value_or(numel()); }

  [[nodiscard]] bool is_frozen() const { return frozen_; }
  /// The dtype of `value()` in a run that computes in `compute`.
  [[nodiscard]] at::ScalarType dtype_for(at::ScalarType compute) const {
    return float32_ ? at::kFloat : compute;
  }

  /// For a caller that writes every element. The first one overwrites, which saves zeroing.
  GradientTarget claim_gradient();
  /// The float32 sum so far, to add to.
  const at::Tensor& gradient();
  /// The memory may be uninitialised.
  void lend_gradient(at::Tensor gradient);

 private:
  bool frozen_ = false;
  bool float32_ = false;
  std::optional<int64_t> active_numel_;
  at::Tensor gradient_;
  bool gradient_written_ = false;
};

}  // namespace meshtrain::nn
