#include "inference/generator.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <span>

namespace meshtrain::inference {

at::Tensor Generator::feed(const std::vector<int>& ids) {
  const at::Tensor tokens = at::empty({1, std::ssize(ids)}, at::kLong);
  std::ranges::copy(ids, tokens.data_ptr<int64_t>());
  const at::Tensor positions = at::arange(length_, length_ + std::ssize(ids), at::kLong);
  length_ += std::ssize(ids);
  return model_.forward({.tokens = tokens, .positions = positions, .cache = &cache_});
}

int sample_token(const at::Tensor& logits, const Sampling& sampling, std::mt19937_64& random) {
  if (sampling.temperature == 0) return logits.argmax().item<int>();
  const auto [sorted, ids] = logits.to(at::kDouble).sort(/*stable=*/true, 0, /*descending=*/true);
  const at::Tensor cumulative =
      sorted.sub(sorted[0]).div(sampling.temperature).softmax(0).cumsum(0);
  const std::span<const double> sums(cumulative.data_ptr<double>(), cumulative.numel());
  const auto first_reaching = [&](double sum) {
    return std::min(std::ranges::lower_bound(sums, sum) - sums.begin(), std::ssize(sums) - 1);
  };
  // Not a standard distribution, whose values differ from one library to the next.
  const double uniform = static_cast<double>(random() >> 11) * 0x1p-53;
  return ids[first_reaching(uniform * sums[first_reaching(sampling.top_p)])].item<int>();
}

}  // namespace meshtrain::inference
