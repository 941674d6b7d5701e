#include "nn/detail/expert_biases.h"

#include "kernels/sum_rows.h"

namespace meshtrain::nn {

at::Tensor RowBiases::added(const at::Tensor& rows, const Parameter& bias) const {
  return kernels::sum_rows(bias.value(), experts.unsqueeze(1), rows);
}

at::Tensor RowBiases::of_rows(const Parameter& bias) const {
  return bias.value().index_select(0, experts);
}

// A bias is a weight whose input is 1, so a grouped GEMM sums its gradient. That needs no atomics,
// and does not wait for a GPU to learn the groups' sizes.
void RowBiases::queue_gradient(Tape& tape, Parameter& bias, const kernels::GatheredRows& grad,
                               const at::Tensor& factors) const {
  if (bias.is_frozen()) return;
  constexpr int64_t kColumns = 8;  // A GPU's grouped GEMM takes no narrower input.
  const at::Tensor x = grad.matrix.new_ones({groups.rows(), kColumns});
  if (factors.defined()) x.mul_(factors.unsqueeze(1));
  const at::Tensor sums = x.new_empty({groups.count(), grad.matrix.size(1), kColumns}, at::kFloat);
  kernels::grouped_weight_gradients(
      {{.out = sums, .write = kernels::Write::kOverwrite, .grad = grad}}, {x}, groups);
  tape.queue_weight_gradient(
      [&bias, sum = sums.select(2, 0).contiguous()] { bias.gradient().add_(sum); });
}

}  // namespace meshtrain::nn
