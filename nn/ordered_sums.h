#pragma once

#include <c10/util/FunctionRef.h>

#include "kernels/fixed_point.h"
#include "nn/tape.h"

// The sums of the bitwise mode. One over features, which tensor parallelism splits, goes through a
// fixed tree of pieces. One over tokens, which the other axes split, is in fixed point.
namespace meshtrain::nn {

/// A rank's share of the pieces that a dimension is cut into on every mesh.
struct Pieces {
  /// The last ones may be short or empty.
  [[nodiscard]] at::Tensor of(const at::Tensor& tensor, int64_t dim, int64_t index) const {
    return tensor.slice(dim, index * length, (index + 1) * length);
  }

  int64_t count = 0;  ///< a power of two, or 0 outside the bitwise mode
  int64_t length = 0;
};

/// Adds `count` terms pairwise into `out`, where `count` is a power of two. `write` computes one.
void sum_pairwise(const at::Tensor& out, int64_t count,
                  c10::function_ref<void(const at::Tensor& to, int64_t index)> write);
/// The same tree over terms that exist. It changes them, and returns the first as the sum.
at::Tensor sum_pairwise(const Tensors& terms);

/// The lengths of the runs of tokens that each give one term of a weight gradient.
std::vector<int64_t> token_runs(const MicroBatch& batch);
/// Adds `grad_out^T x` to a fixed-point gradient.
void add_gradient_terms(Parameter& weight, const at::Tensor& grad_out, const at::Tensor& x,
                        std::span<const int64_t> runs);
/// Queues the sum of these rows for the fixed-point gradient of a vector, and keeps none of them.
void queue_gradient_terms(Tape& tape, Parameter& vector, const kernels::RowTerms& terms);

}  // namespace meshtrain::nn
