#include "nn/ordered_sums.h"

#include <bit>

namespace meshtrain::nn {

void sum_pairwise(const at::Tensor& out, int64_t count,
                  c10::function_ref<void(const at::Tensor&, int64_t)> write) {
  TORCH_CHECK(std::has_single_bit(static_cast<uint64_t>(count)));
  Tensors open;  // the sums of whole subtrees, the largest first
  for (int64_t index = 0; index < count; ++index) {
    write(open.emplace_back(index == 0 ? out : out.new_empty(out.sizes())), index);
    for (int64_t done = index + 1; done % 2 == 0; done /= 2) {
      open.end()[-2].add_(open.back());
      open.pop_back();
    }
  }
}

at::Tensor sum_pairwise(const Tensors& terms) {
  TORCH_CHECK(std::has_single_bit(terms.size()));
  for (size_t gap = 1; gap < terms.size(); gap *= 2) {
    for (size_t i = 0; i < terms.size(); i += 2 * gap) terms[i].add_(terms[i + gap]);
  }
  return terms.front();
}

std::vector<int64_t> token_runs(const MicroBatch& batch) {
  return kernels::token_runs(batch.tokens.size(0), batch.tokens.size(1));
}

void add_gradient_terms(Parameter& weight, const at::Tensor& grad_out, const at::Tensor& x,
                        std::span<const int64_t> runs) {
  const auto [sum, write] = weight.claim_gradient();
  kernels::add_products(sum, *weight.fixed_point(), grad_out, x, runs, write);
}

void queue_gradient_terms(Tape& tape, Parameter& vector, const kernels::RowTerms& terms) {
  const at::Tensor sum =
      terms.values.new_zeros({1, terms.values.size(1), vector.gradient_limbs()}, at::kLong);
  kernels::add_rows(sum, *vector.fixed_point(), terms);
  tape.queue_weight_gradient([&vector, sum] { vector.gradient().add_(sum[0]); });
}

}  // namespace meshtrain::nn
