#pragma once

#include <cmath>

#include "kernels/delta_rule.h"

namespace meshtrain::kernels {

/// The delta rule's queries or keys in ATen: scaled to one length, in float32, and repeated for
/// each value head.
class UnitHeads {
 public:
  static UnitHeads queries(const DeltaTokens& tokens) {
    return {tokens.heads.q, 1 / std::sqrt(static_cast<double>(tokens.heads.q.size(3))),
            tokens.group()};
  }
  static UnitHeads keys(const DeltaTokens& tokens) { return {tokens.heads.k, 1, tokens.group()}; }

  /// Returns [batch, seq, value_heads, key_dim].
  [[nodiscard]] at::Tensor values() const {
    return unit_.mul(length_).unsqueeze(3).expand({-1, -1, -1, group_, -1}).flatten(2, 3);
  }
  /// Returns the gradient of the given heads from that of `values`.
  [[nodiscard]] at::Tensor backward(const at::Tensor& grad_values) const {
    const at::Tensor grad = grad_values.unflatten(2, {-1, group_}).sum(3).mul_(length_);
    return grad.sub(unit_.mul(unit_.mul(grad).sum(3, /*keepdim=*/true))).mul_(inverse_norm_);
  }

 private:
  UnitHeads(const at::Tensor& heads, double length, int64_t group)
      : inverse_norm_(
            heads.to(at::kFloat).square().sum(3, /*keepdim=*/true).add_(kDeltaNormEps).rsqrt_()),
        unit_(heads.mul(inverse_norm_)),
        length_(length),
        group_(group) {}

  at::Tensor inverse_norm_;
  at::Tensor unit_;
  double length_;
  int64_t group_;
};

}  // namespace meshtrain::kernels
