#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "nn/micro_batch.h"
#include "trainer/config/config.h"

namespace meshtrain::trainer {

/// Gives the `seq_len + 1` tokens of a sample, by its number within the step or the validation set.
using ReadSample = std::function<void(int64_t, std::span<int64_t>)>;

/// Cuts the samples of all ranks into what one rank runs: passes of the pipeline schedule, each a
/// list of micro-batches.
class Batches {
 public:
  static Batches of_step(const Config& config, int rank);
  /// Any number of samples. Every rank gets as many passes, filled up with rows that have no
  /// target.
  static Batches of_validation(const Config& config, int rank, int64_t samples);

  [[nodiscard]] int64_t passes() const;
  /// Of all ranks.
  [[nodiscard]] int64_t tokens() const { return shape_.samples * shape_.seq_len; }
  /// The numbers that this rank reads, in order.
  [[nodiscard]] std::vector<int64_t> own_samples() const;
  [[nodiscard]] std::vector<nn::MicroBatch> read_pass(int64_t pass, const ReadSample& read,
                                                      c10::Device device = at::kCPU) const;
  /// One micro-batch, on the meta device.
  [[nodiscard]] nn::MicroBatch without_data() const;

 private:
  struct Shape {
    int64_t samples;
    int64_t seq_len;
    int64_t local_batch;
    int64_t micro_batch;
  };

  Batches(const Config& config, int rank, Shape shape);
  [[nodiscard]] nn::MicroBatch micro_batch_of(at::Tensor tokens, at::Tensor targets) const;
  [[nodiscard]] int64_t first_sample(int64_t pass) const;
  [[nodiscard]] int64_t rows_with_samples(int64_t pass) const;

  Shape shape_;
  int64_t data_ranks_;
  int64_t data_rank_;
  bool for_gpu_;
  at::Tensor positions_;
  std::optional<int64_t> document_end_;
};

}  // namespace meshtrain::trainer
