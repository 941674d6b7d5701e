#include "trainer/step/detail/sample_losses.h"

#include <ATen/ops/from_blob.h>

#include <numeric>

namespace meshtrain::trainer {
namespace {

double sum_of_row(const at::Tensor& by_token, int64_t row, int64_t length) {
  const float* first = by_token.const_data_ptr<float>() + (row * length);
  return std::accumulate(first, first + length, 0.0);
}

}  // namespace

SampleLosses::SampleLosses(const Batches& batches, bool counts, std::vector<int64_t> own_sources)
    : samples_(batches.samples()),
      own_(counts ? batches.own_samples() : std::vector<int64_t>()),
      own_sources_(std::move(own_sources)) {}

void SampleLosses::prepare(std::vector<nn::MicroBatch>& pass) const {
  if (own_.empty()) return;
  for (nn::MicroBatch& batch : pass) {
    batch.token_losses = batch.targets.new_zeros({batch.targets.numel()}, at::kFloat);
    batch.token_z_losses = batch.token_losses.clone();
  }
}

// Only a validation set has spare rows, and they come last.
void SampleLosses::add(const std::vector<nn::MicroBatch>& pass) {
  for (const nn::MicroBatch& batch : pass) {
    const int64_t length = batch.targets.size(1);
    for (int64_t row = 0; row < batch.targets.size(0) && added_ < own_.size(); ++row, ++added_) {
      samples_[own_[added_]] = {
          .cross_entropy = sum_of_row(batch.token_losses, row, length),
          .z_loss = sum_of_row(batch.token_z_losses, row, length),
          .targets = batch.targets[row].ge(0).sum().item<double>(),
          .source = own_sources_.empty() ? 0 : static_cast<double>(own_sources_[added_])};
    }
  }
}

// It is exact, since all ranks but one add zero.
void SampleLosses::all_reduce(const parallel::Group& everyone) {
  const auto count = static_cast<int64_t>(samples_.size() * sizeof(Sample) / sizeof(double));
  everyone.all_reduce(at::from_blob(samples_.data(), {count}, at::kDouble))();
}

double SampleLosses::cross_entropy() const {
  double sum = 0;
  for (const Sample& sample : samples_) sum += sample.cross_entropy;
  return sum;
}

double SampleLosses::z_loss() const {
  double sum = 0;
  for (const Sample& sample : samples_) sum += sample.z_loss;
  return sum;
}

std::map<std::string, double> SampleLosses::means(const std::vector<std::string>& sources) const {
  if (sources.empty()) return {};
  std::vector<Sample> sums(sources.size());
  for (const Sample& sample : samples_) {
    Sample& sum = sums.at(static_cast<size_t>(sample.source));
    sum.cross_entropy += sample.cross_entropy;
    sum.targets += sample.targets;
  }
  std::map<std::string, double> means;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (sums[i].targets > 0) means[sources[i]] = sums[i].cross_entropy / sums[i].targets;
  }
  return means;
}

}  // namespace meshtrain::trainer
