#pragma once

#include <optional>

#include "kernels/fixed_point.h"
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

  // Call these three before the model is sharded.

  /// A frozen parameter is sharded and saved, but has no gradient and no optimizer state.
  void freeze() { frozen_ = true; }
  /// Gathers it in float32 under mixed precision too, as routers need.
  void keep_in_float32() { float32_ = true; }
  /// Its leaves then get the gradient as int64, with a last dimension of that many limbs.
  void sum_in_fixed_point(int limbs) { fixed_point_ = {.limbs = limbs}; }

  /// For a weight of which a token uses only that many elements, such as a stack of experts.
  void set_active_numel(int64_t count) { active_numel_ = count; }
  [[nodiscard]] int64_t active_numel() const { return active_numel_.value_or(numel()); }

  [[nodiscard]] bool is_frozen() const { return frozen_; }
  /// The dtype of `value()` in a run that computes in `compute`.
  [[nodiscard]] at::ScalarType dtype_for(at::ScalarType compute) const {
    return float32_ ? at::kFloat : compute;
  }

  /// The format of this step's gradient, or null if that is float32.
  [[nodiscard]] kernels::FixedPoint* fixed_point() {
    return fixed_point_ ? &*fixed_point_ : nullptr;
  }
  /// 0 for float32.
  [[nodiscard]] int gradient_limbs() const { return fixed_point_ ? fixed_point_->limbs : 0; }

  /// For a caller that writes every element. The first one overwrites, which saves zeroing.
  GradientTarget claim_gradient();
  /// The sum so far, to add to.
  const at::Tensor& gradient();
  /// The memory may be uninitialised.
  void lend_gradient(at::Tensor gradient);

 private:
  bool frozen_ = false;
  bool float32_ = false;
  std::optional<int64_t> active_numel_;
  std::optional<kernels::FixedPoint> fixed_point_;
  at::Tensor gradient_;
  bool gradient_written_ = false;
};

}  // namespace meshtrain::nn
