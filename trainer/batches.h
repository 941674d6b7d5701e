#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "nn/micro_batch.h"
#include "trainer/config/config.h"

namespace meshtrain::trainer {

/// Gives the `seq_len + 1` tokens of a step's sample, by its number within the step.
using ReadSample = std::function<void(int64_t, std::span<int64_t>)>;

/// Cuts a step's samples into what one rank runs: passes of the pipeline schedule, each a list of
/// micro-batches.
class StepBatches {
 public:
  StepBatches(const Config& config, int rank);

  [[nodiscard]] int64_t passes() const { return passes_; }
  /// The tokens of a micro-batch on this rank.
  [[nodiscard]] int64_t micro_batch_tokens() const { return micro_batch_ * positions_.size(0); }
  [[nodiscard]] std::vector<nn::MicroBatch> read_pass(int64_t pass, const ReadSample& read) const;

 private:
  int64_t seq_len_;
  int64_t local_batch_;
  int64_t micro_batch_;
  int64_t data_ranks_;
  int64_t data_rank_;
  int64_t passes_;
  at::Tensor positions_;
  std::optional<int64_t> document_end_;
};

}  // namespace meshtrain::trainer
