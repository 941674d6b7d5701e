#include "inference/generator.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <span>

#include "nn/tape.h"

namespace meshtrain::inference {

Generator::Generator(const job::StoredWeights& weights)
    : model_(weights.model.build()),
      is_cached_(weights.model.support.cache),
      longest_short_sequence_(weights.model.sizes.rope_type == "longrope"
                                  ? weights.model.sizes.rope_original_context
                                  : 0) {
  const parallel::DeviceMesh alone({{"rank", 1}});
  parallel::StateDict state;
  for (nn::Variable* variable : model_->variables()) {
    variable->lend_value(at::empty(variable->shape(), at::kFloat));
    state.emplace(variable->name(),
                  parallel::DTensor::from_local(
                      variable->value(), {alone, {parallel::Replicate{}}, variable->shape()}, 0));
  }
  weights.load(state);
}

at::Tensor Generator::feed(const std::vector<int>& ids) {
  const bool turns_long = std::ssize(ids_) <= longest_short_sequence_ &&
                          std::ssize(ids_) + std::ssize(ids) > longest_short_sequence_;
  if (turns_long) cache_.clear();
  const int64_t first = is_cached_ && !turns_long ? std::ssize(ids_) : 0;
  ids_.insert(ids_.end(), ids.begin(), ids.end());
  const at::Tensor tokens = at::empty({1, std::ssize(ids_) - first}, at::kLong);
  std::ranges::copy(std::span(ids_).subspan(first), tokens.data_ptr<int64_t>());
  const nn::MicroBatch batch{.tokens = tokens,
                             .positions = at::arange(first, std::ssize(ids_), at::kLong),
                             .cache = is_cached_ ? &cache_ : nullptr};
  nn::Tape tape(batch, nn::Gradients::kOff);
  at::Tensor stream;
  for (int unit = 0; unit < model_->unit_count(); ++unit)
    stream = tape.forward(model_->unit(unit), stream, nn::Keep::kEverything);
  return stream.slice(0, stream.size(0) - std::ssize(ids));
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
  // The standard distributions give values that differ from one library to the next.
  const double uniform = static_cast<double>(random() >> 11) * 0x1p-53;
  return ids[first_reaching(uniform * sums[first_reaching(sampling.top_p)])].item<int>();
}

}  // namespace meshtrain::inference
