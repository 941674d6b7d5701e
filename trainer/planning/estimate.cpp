#include "trainer/planning/estimate.h"

#include <algorithm>

#include "diagnostics/error.h"
#include "parallel/pipeline/simulator.h"
#include "trainer/config/keys.h"
#include "trainer/planning/detail/split_model.h"
#include "trainer/planning/detail/step_time.h"
#include "trainer/setup/model_sizes.h"
#include "trainer/setup/parallelize.h"
#include "trainer/setup/registry.h"
#include "trainer/setup/trained_model.h"
#include "trainer/step/batches.h"

namespace meshtrain::trainer {
namespace {

/// As an Engine makes them.
int most_groups(const Layout& layout, const parallel::PipelinePlan& pipeline, nn::Model& model) {
  const auto for_degree = [](int degree, int groups) { return degree > 1 ? groups : 0; };
  // Activations and gradients, to the stage before and to the one after.
  const int channels = pipeline.schedule.stages() == 2 ? 2 : 4;
  const bool ties = std::ranges::any_of(pipeline.holders(model),
                                        [](const auto& held) { return held.second.size() > 1; });
  const int stage = layout.fsdp * layout.cp * layout.tp;
  const int expert_shards = stage / layout.ep / layout.etp;
  const bool shards_experts_apart = layout.ep > 1 || layout.etp != layout.tp;
  // For the dispatch, for the experts' FSDP, and to sum the routers' counts.
  const int for_experts = for_degree(layout.ep, 1) +
                          for_degree(expert_shards, shards_experts_apart ? 2 : 0) +
                          for_degree(stage * layout.ddp, 1);
  return (nn::expert_layers(model).empty() ? 0 : for_experts) + for_degree(layout.world_size(), 1) +
         for_degree(layout.fsdp * layout.cp, 2) + for_degree(layout.ddp, 1) +
         for_degree(layout.cp, 1) + for_degree(layout.tp, 1) +
         for_degree(layout.pp, channels + (ties ? 1 : 0));
}

StepCounts count_step(const Config& config, c10::ScalarType dtype, bool rehearses) {
  const Layout layout = Layout::of(config);
  const SplitModel split(config);
  nn::Model* const model = &split.model();
  const parallel::PipelinePlan pipeline = plan_pipeline(config, *model);
  const Batches batches = Batches::of_step(config, 0);
  const bool defers =
      std::ranges::count(pipeline.schedule.actions[0], parallel::Action::Kind::kBackwardWeights,
                         &parallel::Action::kind) > 0;
  const auto optimizer = make_optimizer(config.optimizer);
  Replay replay{.rehearsal = split.rehearsal(batches, dtype),
                .pipeline = &pipeline,
                .fsdp = fsdp_options(config),
                .shard_degree = layout.fsdp * layout.cp,
                .replicas = layout.ddp,
                .passes = batches.passes(),
                .on_gpu = config.job.device == "cuda",
                .optimizer = optimizer.get(),
                .rehearses = rehearses};
  replay.fsdp.compute = dtype;
  if (defers) replay.rehearsal.weight_gradients = nn::WeightGradients::kDeferred;
  StepCounts counts{.parameters = model->parameter_count(),
                    .flops_per_token = model->flops_per_token(config.training.seq_len),
                    .bubble = parallel::simulate(pipeline.schedule).bubble,
                    .groups = most_groups(layout, pipeline, *model),
                    .active_parameters = model->active_parameter_count()};
  int64_t most_passes = 0;
  for (const Config::Stage& stage : config.training.stages) {
    most_passes =
        std::max(most_passes, stage.global_batch_size.value_or(0) /
                                  config.training.local_batch_size / layout.data_parallel());
  }
  for (int rank = 0; rank < layout.pp; ++rank) {
    RankStep& stage = counts.stages.emplace_back(replay_rank(replay, rank));
    // Accumulation keeps the gradients alive, so a later stage's larger batch may set the peak.
    if (most_passes > replay.passes) {
      const int64_t passes = std::exchange(replay.passes, most_passes);
      stage.at_peak = replay_rank(replay, rank).at_peak;
      replay.passes = passes;
    }
    // The copy that a background save writes from is in the host's memory. Replicas share it out.
    if (!replay.on_gpu && config.checkpoint.enable && config.checkpoint.async_mode != "disabled") {
      stage.at_peak[kBuffers] +=
          ((4 * stage.own_parameters) + stage.at_peak[kOptimizer]) / layout.ddp;
    }
  }
  if (std::ranges::max(counts.stages, {}, &RankStep::optimizer_flops).optimizer_flops > 0) {
    counts.groups += (layout.fsdp * layout.cp * layout.tp > 1 ? 1 : 0) + (layout.ddp > 1 ? 1 : 0);
  }
  counts.unpriced = std::move(replay.unpriced);
  return counts;
}

}  // namespace

StepCounts StepCounts::of(const Config& config, c10::ScalarType dtype) {
  return count_step(config, dtype, /*rehearses=*/true);
}

StepCounts StepCounts::at_launch(const Config& config, c10::ScalarType dtype) {
  return count_step(config, dtype, /*rehearses=*/chosen_entry(config.model) == nullptr);
}

int64_t validation_peak_bytes(const Config& config, int64_t samples, c10::ScalarType dtype) {
  const SplitModel split(config);
  const Rehearsal rehearsal = split.rehearsal(Batches::of_validation(config, 0, samples), dtype);
  // As at the launch, a registered family's code is not run on meta tensors.
  if (chosen_entry(config.model) != nullptr) return stream_bytes(rehearsal, 0);
  int64_t peak = 0;
  const std::vector<int> kinds = first_of_each_kind(rehearsal);
  for (int unit = 0; unit < std::ssize(kinds); ++unit) {
    if (kinds[unit] == unit) peak = std::max(peak, forward_peak_bytes(rehearsal, unit));
  }
  return peak;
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

Estimate Estimate::of(const Config& config, const Machine& machine) {
  Estimate estimate{.config = config};
  estimate.config.job.device = machine.is_gpu ? "cuda" : "cpu";
  const StepCounts& counts = estimate.counts = StepCounts::of(estimate.config, machine.dtype);
  const Layout layout = Layout::of(config);
  estimate.runtime_bytes = machine.runtime_bytes + (counts.groups * machine.bytes_per_group);
  estimate.memory_bytes =
      static_cast<double>(counts.fullest().peak_bytes()) + estimate.runtime_bytes;
  estimate.fits = estimate.memory_bytes <= kUsableShareOfMemory * machine.memory_bytes;
  for (const RankStep& stage : counts.stages) {
    estimate.step_seconds =
        std::max(estimate.step_seconds, seconds_of(stage, counts.bubble, layout, machine));
  }
  estimate.tokens_per_second =
      static_cast<double>(config.training.global_batch_size * config.training.seq_len) /
      estimate.step_seconds / layout.world_size();
  estimate.mfu = 100 * estimate.tokens_per_second * static_cast<double>(counts.flops_per_token) /
                 machine.peak_flops;
  return estimate;
}

}  // namespace meshtrain::trainer
