#include "trainer/parallel_model.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include "checkpoint/model_state.h"
#include "device/transfer.h"
#include "nn/loss_term.h"
#include "nn/without_dropout.h"
#include "trainer/bitwise.h"
#include "trainer/micro_batches.h"
#include "trainer/split_check.h"

namespace meshtrain::trainer {
namespace {

std::unique_ptr<nn::Model> build_checked(const job::StepSpec& spec, parallel::World& world,
                                         c10::Device device,
                                         const std::vector<Transform>& transforms) {
  check_split_is_same_model(spec, world, device);
  return build_transformed(spec, transforms);
}

/// Context-parallel ranks see different tokens, so for the weights they are data-parallel ranks.
parallel::DeviceMesh data_mesh_of(const parallel::DeviceMesh& mesh) {
  return mesh.flatten({"dp_shard", "cp"}, "fsdp").slice({"dp_replicate", "fsdp"});
}

parallel::FsdpOptions computing_in(const at::TensorOptions& compute, parallel::FsdpOptions fsdp) {
  fsdp.compute = compute;
  return fsdp;
}

}  // namespace

ParallelModel::ParallelModel(const job::StepSpec& spec, parallel::World& world,
                             const at::TensorOptions& compute,
                             const std::vector<Transform>& transforms)
    : spec_(spec),
      world_(&world),
      mesh_(spec.mesh.layout.mesh()),
      model_(build_checked(spec, world, compute.device(), transforms)),
      layouts_(split_units(*model_, spec, world)),
      sharded_(*model_, layouts_, world, data_mesh_of(mesh_),
               spec.mesh.pipeline.stages_of(index_on({"pp"})),
               computing_in(compute, spec.mesh.fsdp)),
      pipeline_(spec.mesh.pipeline, *model_, sharded_, world, mesh_.slice({"pp"}),
                spec.mesh.layout.tp),
      world_group_(world.everyone("step totals")),
      summation_(&summation_of(spec)),
      loss_terms_(nn::loss_term_fields(*model_)) {}

report::Stats ParallelModel::forward_backward(const data::Batch& batch,
                                              const StepOptions& options) {
  const kernels::FixedOrder order = summation_->kernel_order();
  std::optional<nn::WithoutDropout> without_dropout;
  if (!spec_.compute.dropout) without_dropout.emplace();
  report::Stats stats;
  stats.tokens = batch.spec.tokens();
  const LocalSums sums = summation_->step(*this, batch, options.probe, stats);
  for (const std::string& field : loss_terms_) {
    stats.add({.name = field,
               .reduction = report::Reduction::kPerTarget,
               .local = sums.terms.contains(field) ? sums.terms.at(field) : zero(),
               .decimals = 4});
  }
  for (const Meter& meter : meters_) meter(stats);
  add_traffic(sums, stats);
  stats.reduce(sums.totals, world_group_);
  return stats;
}

LocalSums ParallelModel::accumulate_gradients(const data::Batch& batch, nn::Probe* probe,
                                              LossTally& tally) {
  report::BytesByAxis sent_before = report::bytes_sent(*world_);
  LocalSums sums{.totals = {.cross_entropy = zero()}};
  sharded_.clear_gradients();
  const int64_t accumulation_steps = batch.spec.accumulation_steps();
  for (int64_t index = 0; index < accumulation_steps; ++index) {
    std::vector<nn::MicroBatch> batches;
    world_->ledger().charge(parallel::Part::kData, [&] { batches = cut(batch, index, tally); });
    for (nn::MicroBatch& micro_batch : batches) micro_batch.probe = probe;
    sums.totals.targets += share_of_targets(batches);
    if (index == 0 && world_->streams().concurrent) {
      pipeline_.warm_up(batches.front(), nn::Gradients::kOn);
      sent_before = report::bytes_sent(*world_);
    }
    const parallel::Losses losses =
        pipeline_.forward_backward(batches, index + 1 == accumulation_steps);
    sums.totals.cross_entropy.add_(share_of_loss(losses.cross_entropy));
    if (has_losses()) tally.add(batches);
    for (const auto& [field, sum] : losses.terms) nn::add_to(sums.terms, field, sum);
  }
  pipeline_.finish_gradients();
  // The experts' load is measured before the update, which would sum their counts.
  if (spec_.model.has_experts) sharded_.sum_statistics();
  std::ranges::transform(report::bytes_sent(*world_), sent_before, sums.bytes_sent.begin(),
                         std::minus());
  return sums;
}

void ParallelModel::add_traffic(const LocalSums& sums, report::Stats& stats) const {
  // The first rank of each pipeline stage stands for the stage, as it does in `meshtrain plan`.
  const bool is_first_of_stage = world_->rank() % (mesh_.size() / mesh_.size(0)) == 0;
  for (size_t axis = 0; axis < report::kAxes.size(); ++axis) {
    stats.add({.name = concat("bytes_sent/", report::kAxes.at(axis).name),
               .local = is_first_of_stage ? static_cast<double>(sums.bytes_sent.at(axis)) : 0,
               .format = report::Format::kCount});
  }
}

LossSum ParallelModel::evaluate(const data::Batch& batch, LossSum so_far) {
  const kernels::FixedOrder order = summation_->kernel_order();
  return summation_->evaluate(*this, batch, so_far);
}

LossSum ParallelModel::accumulate_losses(const data::Batch& batch, LossSum so_far,
                                         LossTally& tally) {
  for (int64_t index = 0; index < batch.spec.accumulation_steps(); ++index) {
    const std::vector<nn::MicroBatch> batches = cut(batch, index, tally);
    if (world_->streams().concurrent) pipeline_.warm_up(batches.front(), nn::Gradients::kOff);
    // Meeting each time keeps a rank from running so far ahead that its wait times out.
    const std::vector<double> sums = report::sum_over_ranks(
        {share_of_loss(pipeline_.evaluate(batches)), share_of_targets(batches)}, world_group_);
    so_far.loss += sums[0];
    so_far.targets += std::llround(sums[1]);
    if (has_losses()) tally.add(batches);
  }
  return so_far;
}

void ParallelModel::forward(const std::vector<nn::MicroBatch>& batches) {
  const kernels::FixedOrder order = summation_->kernel_order();
  if (world_->streams().concurrent) pipeline_.warm_up(batches.front(), nn::Gradients::kOff);
  std::ignore = pipeline_.evaluate(batches);
  std::ignore = sum_over_ranks({0});  // The ranks meet here, as they do in `accumulate_losses`.
}

parallel::StateDict ParallelModel::state_dict(StateUse use) const {
  parallel::StateDict state;
  for (auto& [name, tensor] : sharded_.state_dict())
    state.emplace(checkpoint::kModelPrefix + name, std::move(tensor));
  if (use == StateUse::kLoad) return state;
  for (const nn::Parameter* mirror : pipeline_.mirrors())
    state.erase(checkpoint::kModelPrefix + mirror->name());
  return state;
}

bool ParallelModel::has_losses() const {
  return spec_.mesh.pipeline.schedule.rank_of_stage.back() == index_on({"pp"}) &&
         index_on({"tp"}) == 0;
}

bool ParallelModel::counts_here(const parallel::ShardedParameter& sharded) const {
  return sharded.gradient.spec().replica_index(world_->rank()) == 0 &&
         !pipeline_.mirrors().contains(sharded.parameter);
}

std::vector<at::Tensor> ParallelModel::counted_gradients() const {
  std::vector<at::Tensor> counted;
  for (const parallel::ShardedParameter& sharded : sharded_.parameters()) {
    if (!sharded.parameter->is_frozen() && counts_here(sharded))
      counted.push_back(sharded.gradient.local());
  }
  return counted;
}

std::vector<double> ParallelModel::sum_over_ranks(std::vector<double> local) const {
  const at::Tensor sums =
      device::upload(at::from_blob(local.data(), {std::ssize(local)}, at::kDouble), device());
  world_group_.all_reduce(sums)();
  return report::to_vector(sums);
}

at::Tensor ParallelModel::zero() const {
  return at::zeros({}, sharded_.compute().dtype(at::kDouble));
}

int ParallelModel::index_on(const std::vector<std::string>& axes) const {
  return mesh_.slice(axes).index_of(world_->rank());
}

std::vector<nn::MicroBatch> ParallelModel::cut(const data::Batch& batch, int64_t accumulation_step,
                                               const LossTally& tally) const {
  std::vector<nn::MicroBatch> batches =
      micro_batches(spec_, world_->rank(), batch, accumulation_step, device());
  if (has_losses()) tally.prepare(batches);
  return batches;
}

// All ranks of a tensor-parallel group compute the same cross-entropy.
at::Tensor ParallelModel::share_of_loss(const at::Tensor& loss) const {
  return index_on({"tp"}) == 0 ? loss : zero();
}

// Every pipeline stage and tensor-parallel rank reads the same samples.
double ParallelModel::share_of_targets(const std::vector<nn::MicroBatch>& batches) const {
  if (index_on({"pp", "tp"}) != 0) return 0;
  int64_t targets = 0;
  for (const nn::MicroBatch& batch : batches) targets += batch.target_count;
  return static_cast<double>(targets);
}

}  // namespace meshtrain::trainer
