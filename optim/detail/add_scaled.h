#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/fixed_order.h"

namespace meshtrain::optim {

/// `sum += factor * term`, in float32. ATen may fuse the two in its vector loop and not in the
/// scalar loop for the rest, and which elements are the rest depends on the shards and threads.
inline at::Tensor add_scaled(const at::Tensor& sum, const at::Tensor& term, double factor) {
  return kernels::FixedOrder::is_on() ? sum.add_(term.to(at::kFloat).mul(factor))
                                      : sum.add_(term, factor);
}

}  // namespace meshtrain::optim
