#include "trainer/batches.h"

#include "parallel/context/context_parallel.h"
#include "trainer/layout.h"

namespace meshtrain::trainer {

StepBatches::StepBatches(const Config& config, int rank)
    : seq_len_(config.training.seq_len),
      local_batch_(config.training.local_batch_size),
      micro_batch_(micro_batch_size(config)),
      data_ranks_(Layout::of(config).data_parallel()),
      data_rank_(Layout::of(config).mesh().slice({"dp_replicate", "dp_shard"}).index_of(rank)),
      passes_(config.training.global_batch_size / (local_batch_ * data_ranks_)),
      document_end_(config.model.document_mask ? config.model.eos_id : std::nullopt) {
  const parallel::DeviceMesh context = Layout::of(config).mesh().slice({"cp"});
  positions_ = parallel::context_positions(seq_len_, context.index_of(rank), context.size());
}

std::vector<nn::MicroBatch> StepBatches::read_pass(int64_t pass, const ReadSample& read) const {
  const at::Tensor samples = positions_.new_empty({local_batch_, seq_len_ + 1});
  const std::span<int64_t> ids(samples.data_ptr<int64_t>(), samples.numel());
  const int64_t first = ((pass * data_ranks_) + data_rank_) * local_batch_;
  for (int64_t row = 0; row < local_batch_; ++row) {
    read(first + row, ids.subspan(row * (seq_len_ + 1), seq_len_ + 1));
  }
  std::vector<nn::MicroBatch> batches;
  for (const at::Tensor& rows : samples.split(micro_batch_)) {
    const at::Tensor inputs = rows.narrow(1, 0, seq_len_);
    nn::MicroBatch batch{.tokens = inputs.index_select(1, positions_),
                         .targets = rows.narrow(1, 1, seq_len_).index_select(1, positions_),
                         .positions = positions_};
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
