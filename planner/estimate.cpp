#include "planner/estimate.h"

#include <algorithm>

#include "parallel/pipeline/simulator.h"
#include "planner/step_time.h"
#include "trainer/micro_batches.h"

namespace meshtrain::planner {
namespace {

/// Counts the process groups that a `trainer::ParallelModel` makes.
int most_groups(const Replay& replay) {
  const job::Layout& layout = replay.mesh->layout;
  const bool ties =
      std::ranges::any_of(replay.holders, [](const auto& held) { return held.second.size() > 1; });
  const int stage = layout.fsdp * layout.cp * layout.tp;
  const int expert_shards = stage / layout.ep / layout.etp;
  const bool shards_experts_apart = layout.ep > 1 || layout.etp != layout.tp;
  // Experts have groups for the dispatch, for their FSDP, and to sum the routers' counts.
  const int for_experts = groups_for(layout.ep, 1) +
                          groups_for(expert_shards, shards_experts_apart ? 2 : 0) +
                          groups_for(stage * layout.ddp, 1);
  return dense_groups(layout, replay.mesh->pipeline.schedule.stages()) +
         groups_for(layout.pp, ties ? 1 : 0) +
         (nn::expert_layers(*replay.meta_run.model).empty() ? 0 : for_experts);
}

}  // namespace

int dense_groups(const job::Layout& layout, int stages) {
  // A stage has a channel for activations and one for gradients to each of its neighbours.
  return groups_for(layout.world_size(), 1) + groups_for(layout.fsdp * layout.cp, 2) +
         groups_for(layout.ddp, 1) + groups_for(layout.cp, 1) + groups_for(layout.tp, 1) +
         groups_for(layout.pp, stages == 2 ? 2 : 4);
}

StepCounts StepCounts::of(const job::StepSpec& spec, c10::ScalarType dtype, UnitCode code) {
  const job::Layout& layout = spec.mesh.layout;
  const parallel::PipelinePlan& pipeline = spec.mesh.pipeline;
  const data::BatchSpec batch = trainer::training_batch(spec, 0);
  Replay replay{.mesh = &spec.mesh,
                .meta_run = MetaRun(spec, batch, dtype, code),
                .fsdp = spec.mesh.fsdp,
                .on_gpu = spec.compute.device == job::DeviceKind::kCuda,
                .optimizer = spec.optimizer.make()};
  replay.fsdp.compute = dtype;
  if (std::ranges::count(pipeline.schedule.actions[0], parallel::Action::Kind::kBackwardWeights,
                         &parallel::Action::kind) > 0)
    replay.meta_run.weight_gradients = nn::WeightGradients::kDeferred;
  const nn::Model& model = *replay.meta_run.model;
  replay.holders = pipeline.holders(model);
  StepCounts counts{.parameters = model.parameter_count(),
                    .flops_per_token = model.flops_per_token(batch.seq_len),
                    .bubble = parallel::simulate(pipeline.schedule).bubble,
                    .groups = most_groups(replay),
                    .active_parameters = model.active_parameter_count()};
  int64_t most_steps = 0;
  for (const auto& [step, samples] : spec.mesh.batch.changes)
    most_steps = std::max(most_steps, samples / batch.local_batch / batch.data_ranks);
  for (int rank = 0; rank < layout.pp; ++rank) {
    RankStep& stage =
        counts.stages.emplace_back(replay_rank(replay, rank, batch.accumulation_steps()));
    // Accumulation keeps the gradients alive, so a later stage's larger batch may set the peak.
    if (most_steps > batch.accumulation_steps())
      stage.at_peak = replay_rank(replay, rank, most_steps).at_peak;
    // The copy that a background save writes from is in the host's memory. Replicas share it out.
    if (!replay.on_gpu && spec.saves_in_background) {
      stage.at_peak[kBuffers] +=
          ((4 * stage.local_parameters) + stage.at_peak[kOptimizer]) / layout.ddp;
    }
  }
  if (std::ranges::max(counts.stages, {}, &RankStep::optimizer_flops).optimizer_flops > 0) {
    counts.groups += groups_for(layout.fsdp * layout.cp * layout.tp, 1) + groups_for(layout.ddp, 1);
  }
  counts.uncosted = std::move(replay.meta_run.uncosted);
  return counts;
}

const RankStep& StepCounts::fullest() const {
  return *std::ranges::max_element(stages, {}, &RankStep::peak_bytes);
}

BytesByAxis StepCounts::most_sent() const {
  BytesByAxis most{};
  for (const RankStep& stage : stages)
    std::ranges::transform(most, stage.sent, most.begin(), std::ranges::max);
  return most;
}

double Estimate::step_seconds_on(const Machine& machine) const {
  double seconds = 0;
  for (const RankStep& stage : counts.stages)
    seconds = std::max(seconds, seconds_of(stage, counts.bubble, spec.mesh.layout, machine));
  return seconds;
}

Estimate Estimate::of(job::StepSpec spec, const Machine& machine, UnitCode code) {
  spec.compute.device = machine.device();
  Estimate estimate{.spec = std::move(spec)};
  const StepCounts& counts = estimate.counts = StepCounts::of(estimate.spec, machine.dtype, code);
  const job::Layout& layout = estimate.spec.mesh.layout;
  const job::BatchSizes& batch = estimate.spec.mesh.batch;
  estimate.runtime_bytes = machine.runtime_bytes + (counts.groups * machine.bytes_per_group);
  estimate.memory_bytes =
      static_cast<double>(counts.fullest().peak_bytes()) + estimate.runtime_bytes;
  estimate.fits = estimate.memory_bytes <= kUsableShareOfMemory * machine.memory_bytes;
  estimate.step_seconds = estimate.step_seconds_on(machine);
  estimate.tokens_per_second = static_cast<double>(batch.global * batch.seq_len) /
                               estimate.step_seconds / layout.world_size();
  estimate.mfu = 100 * estimate.tokens_per_second * static_cast<double>(counts.flops_per_token) /
                 machine.peak_flops;
  return estimate;
}

}  // namespace meshtrain::planner
