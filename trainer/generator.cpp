#include "trainer/generator.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <span>

#include "trainer/engine.h"
#include "trainer/starting_point.h"

namespace meshtrain::trainer {

Generator::Generator(checkpoint::Reader& reader) : model_(build_model(saved_config(reader).model)) {
  for (nn::Parameter* parameter : model_->parameters()) {
    const std::string name = kModelPrefix + parameter->name();
    reader.expect(name, parameter->shape());
    parameter->lend_value(reader.read_whole(name).to(at::kFloat));
  }
}

at::Tensor Generator::feed(const std::vector<int>& ids) {
  const at::Tensor tokens = at::empty({1, std::ssize(ids)}, at::kLong);
  std::ranges::copy(ids, tokens.data_ptr<int64_t>());
  nn::Tape tape({.tokens = tokens,
                 .positions = at::arange(length_, length_ + std::ssize(ids), at::kLong),
                 .cache = &cache_},
                nn::Gradients::kOff);
  length_ += std::ssize(ids);
  at::Tensor stream;
  for (int unit = 0; unit < model_->unit_count(); ++unit) {
    stream = tape.forward(model_->unit(unit), stream, nn::Keep::kEverything);
  }
  return stream;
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

}  // namespace meshtrain::trainer
