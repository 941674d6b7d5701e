#include "trainer/micro_batches.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <numeric>

#include "device/transfer.h"
#include "parallel/context/context_parallel.h"

namespace meshtrain::trainer {
namespace {

static_assert(data::kMaskedTarget == nn::kNoTarget);

/// Returns a micro-batch that has all but its ids.
nn::MicroBatch blank_micro_batch(const job::StepSpec& step, int rank, int64_t seq_len) {
  const job::Layout& layout = step.mesh.layout;
  nn::MicroBatch blank{.positions = parallel::context_positions(
                           seq_len, layout.mesh().slice({"cp"}).index_of(rank), layout.cp),
                       .sample_length = seq_len};
  // A GPU does far more arithmetic for each byte that it moves.
  if (step.compute.device == job::DeviceKind::kCuda) blank.head_chunk *= 8;
  return blank;
}

/// A validation batch need not be a multiple of the pipeline's micro-batch.
int64_t micro_batch_rows(const job::MeshSpec& mesh, const data::BatchSpec& batch) {
  return mesh.layout.pp > 1 ? std::gcd(batch.local_batch, mesh.micro_batch) : batch.local_batch;
}

/// Copies the rows of one accumulation step out of one of a batch's arrays, as int64.
template <class T>
at::Tensor rows_of_accumulation_step(const std::vector<T>& values, const data::BatchSpec& batch,
                                     int64_t accumulation_step) {
  const int64_t size = batch.local_batch * batch.seq_len;
  at::Tensor rows = at::empty({batch.local_batch, batch.seq_len}, at::kLong);
  std::copy_n(values.begin() + (accumulation_step * size), size, rows.data_ptr<int64_t>());
  return rows;
}

}  // namespace

data::BatchSpec training_batch(const job::StepSpec& step, int rank) {
  const job::MeshSpec& mesh = step.mesh;
  const models::ModelKeys& model = step.model.keys;
  return {.samples = mesh.batch.global,
          .seq_len = mesh.batch.seq_len,
          .local_batch = mesh.keys.local_batch_size,
          .data_ranks = mesh.layout.data_parallel(),
          .data_rank = mesh.layout.mesh().slice({"dp_replicate", "dp_shard"}).index_of(rank),
          .document_end = model.document_mask ? model.eos_id : std::nullopt};
}

data::BatchSpec validation_batch(const job::StepSpec& step, int rank, int64_t samples) {
  data::BatchSpec batch = training_batch(step, rank);
  batch.samples = samples;
  batch.seq_len = step.mesh.batch.validation_seq_len.value_or(batch.seq_len);
  batch.local_batch =
      std::min(step.mesh.keys.validation_batch_size, ((samples - 1) / batch.data_ranks) + 1);
  batch.fills_spare_rows = step.model.sizes.num_experts > 0;
  return batch;
}

std::vector<nn::MicroBatch> micro_batches(const job::StepSpec& step, int rank,
                                          const data::Batch& batch, int64_t accumulation_step,
                                          c10::Device device) {
  const data::BatchSpec& spec = batch.spec;
  const at::Tensor all_tokens = rows_of_accumulation_step(batch.tokens, spec, accumulation_step);
  const at::Tensor all_targets = rows_of_accumulation_step(batch.targets, spec, accumulation_step);
  if (const auto& mask = step.model.family->mask_targets)
    all_targets.masked_fill_(mask(step.model.sizes, all_tokens, all_targets), nn::kNoTarget);
  at::Tensor documents;
  if (spec.document_end) {
    const at::Tensor ends = rows_of_accumulation_step(batch.ends_document, spec, accumulation_step);
    documents = ends.cumsum(1).sub_(ends);
  }

  const nn::MicroBatch blank = blank_micro_batch(step, rank, spec.seq_len);
  const int64_t rows = micro_batch_rows(step.mesh, spec);
  std::vector<nn::MicroBatch> result;
  for (int64_t row = 0; row < spec.local_batch; row += rows) {
    const auto local_part = [&](const at::Tensor& ids) {
      return ids.narrow(0, row, rows).index_select(1, blank.positions);
    };
    const at::Tensor targets = local_part(all_targets);
    nn::MicroBatch& micro_batch = result.emplace_back(blank);
    micro_batch.tokens = device::upload(local_part(all_tokens), device);
    micro_batch.targets = device::upload(targets, device);
    micro_batch.target_count = targets.ge(0).sum().item<int64_t>();
    if (documents.defined()) micro_batch.documents = documents.narrow(0, row, rows).clone();
  }
  return result;
}

nn::MicroBatch micro_batch_without_data(const job::StepSpec& step, const data::BatchSpec& batch) {
  nn::MicroBatch blank = blank_micro_batch(step, 0, batch.seq_len);
  blank.tokens = blank.targets = blank.positions.new_empty(
      {micro_batch_rows(step.mesh, batch), blank.positions.size(0)}, at::TensorOptions(at::kMeta));
  return blank;
}

}  // namespace meshtrain::trainer
