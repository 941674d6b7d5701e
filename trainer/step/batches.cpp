#include "trainer/step/batches.h"

#include <algorithm>
#include <numeric>

#include "device/transfer.h"
#include "parallel/context/context_parallel.h"
#include "trainer/setup/layout.h"

namespace meshtrain::trainer {

Batches Batches::of_step(const Config& config, int rank) {
  return {config,
          rank,
          {.samples = config.training.global_batch_size,
           .seq_len = config.training.seq_len,
           .local_batch = config.training.local_batch_size,
           .micro_batch = micro_batch_size(config)}};
}

Batches Batches::of_validation(const Config& config, int rank, int64_t samples) {
  const Layout layout = Layout::of(config);
  const int64_t local_batch =
      std::min(config.validation.local_batch_size, ((samples - 1) / layout.data_parallel()) + 1);
  return {config,
          rank,
          {.samples = samples,
           .seq_len = config.validation.seq_len,
           .local_batch = local_batch,
           .micro_batch =
               layout.pp > 1 ? std::gcd(local_batch, micro_batch_size(config)) : local_batch}};
}

Batches::Batches(const Config& config, int rank, Shape shape)
    : shape_(shape),
      data_ranks_(Layout::of(config).data_parallel()),
      data_rank_(Layout::of(config).mesh().slice({"dp_replicate", "dp_shard"}).index_of(rank)),
      for_gpu_(config.job.device == "cuda"),
      document_end_(config.model.document_mask ? config.model.eos_id : std::nullopt) {
  const parallel::DeviceMesh context = Layout::of(config).mesh().slice({"cp"});
  positions_ = parallel::context_positions(shape.seq_len, context.index_of(rank), context.size());
}

int64_t Batches::passes() const {
  return ((shape_.samples - 1) / (shape_.local_batch * data_ranks_)) + 1;
}

int64_t Batches::first_sample(int64_t pass) const {
  return ((pass * data_ranks_) + data_rank_) * shape_.local_batch;
}

int64_t Batches::rows_with_samples(int64_t pass) const {
  return std::clamp<int64_t>(shape_.samples - first_sample(pass), 0, shape_.local_batch);
}

std::vector<int64_t> Batches::own_samples() const {
  std::vector<int64_t> own;
  for (int64_t pass = 0; pass < passes(); ++pass) {
    for (int64_t row = 0; row < rows_with_samples(pass); ++row) {
      own.push_back(first_sample(pass) + row);
    }
  }
  return own;
}

nn::MicroBatch Batches::micro_batch_of(at::Tensor tokens, at::Tensor targets) const {
  nn::MicroBatch batch{
      .tokens = std::move(tokens), .targets = std::move(targets), .positions = positions_};
  // A GPU does far more arithmetic for each byte that it moves.
  if (for_gpu_) batch.head_chunk *= 8;
  return batch;
}

nn::MicroBatch Batches::without_data() const {
  const at::Tensor ids =
      positions_.new_empty({shape_.micro_batch, positions_.size(0)}, at::TensorOptions(at::kMeta));
  return micro_batch_of(ids, ids);
}

std::vector<nn::MicroBatch> Batches::read_pass(int64_t pass, const ReadSample& read,
                                               c10::Device device) const {
  const int64_t seq_len = shape_.seq_len;
  const at::Tensor samples = positions_.new_zeros({shape_.local_batch, seq_len + 1});
  const std::span<int64_t> ids(samples.data_ptr<int64_t>(), samples.numel());
  const int64_t filled = rows_with_samples(pass);
  for (int64_t row = 0; row < filled; ++row) {
    read(first_sample(pass) + row, ids.subspan(row * (seq_len + 1), seq_len + 1));
  }
  const at::Tensor targets = samples.narrow(1, 1, seq_len).index_select(1, positions_);
  targets.slice(0, filled).fill_(nn::kNoTarget);

  std::vector<nn::MicroBatch> batches;
  for (int64_t row = 0; row < shape_.local_batch; row += shape_.micro_batch) {
    const at::Tensor inputs = samples.narrow(0, row, shape_.micro_batch).narrow(1, 0, seq_len);
    nn::MicroBatch batch =
        micro_batch_of(device::upload(inputs.index_select(1, positions_), device),
                       device::upload(targets.narrow(0, row, shape_.micro_batch), device));
    if (document_end_) {
      // The end token is the last of its document.
      const at::Tensor ends = inputs.eq(*document_end_).to(at::kLong);
      batch.documents = ends.cumsum(1).sub_(ends);
    }
    batches.push_back(std::move(batch));
  }
  return batches;
}

}  // namespace meshtrain::trainer
