#include "trainer/planning/estimate.h"

#include <algorithm>
#include <numeric>

#include "diagnostics/error.h"
#include "parallel/pipeline/simulator.h"
#include "trainer/config/keys.h"
#include "trainer/planning/ledger.h"
#include "trainer/setup/model_sizes.h"
#include "trainer/setup/parallelize.h"
#include "trainer/setup/registry.h"
#include "trainer/setup/trained_model.h"
#include "trainer/step/batches.h"

namespace meshtrain::trainer {
namespace {

/// Those of forward and of the input gradients. The weight gradients' have no traffic.
constexpr double kShareOfGemmsBesideTp = 2.0 / 3;

/// The rate at which a rank sends in a group of `size` ranks that lie `stride` apart. A ring
/// through several ranks of a machine can use the network ports of them all.
double rate_in_group(const Machine& machine, int size, int stride) {
  if (int64_t{size} * stride <= machine.ranks_per_machine) return machine.link_rate;
  return std::min(machine.link_rate,
                  machine.network_rate * std::max(1, machine.ranks_per_machine / stride));
}

/// An optimizer's work on whole matrices, such as Muon's, with their gather and scatter.
double whole_matrix_seconds(const RankStep& rank, const Layout& layout, const Machine& machine) {
  const int shards = layout.fsdp * layout.cp * layout.tp;
  const auto bytes = static_cast<double>(rank.optimizer_bytes);
  const double sending =
      (2 * bytes / layout.ddp * (shards - 1) / shards / rate_in_group(machine, shards, 1)) +
      (2 * bytes * (layout.ddp - 1) / layout.ddp / rate_in_group(machine, layout.ddp, shards));
  const double computing = rank.optimizer_flops / machine.product_flops;
  return machine.is_gpu ? std::max(computing, sending) : computing + sending;
}

/// Unlike a ring's, each byte for another machine goes through the rank's own network port.
double all_to_all_seconds(const RankStep& rank, const Layout& layout, const Machine& machine) {
  if (layout.ep == 1) return 0;
  const auto bytes = static_cast<double>(rank.sent[kEp]);
  const int near = std::clamp(machine.ranks_per_machine / layout.etp, 1, layout.ep);
  return std::max(bytes / machine.link_rate,
                  bytes * (layout.ep - near) / (layout.ep - 1) / machine.network_rate);
}

double seconds_of(const RankStep& rank, double bubble, const Layout& layout,
                  const Machine& machine) {
  const auto sending = [&](AxisIndex axis, int size, int stride) {
    return static_cast<double>(rank.sent.at(axis)) / rate_in_group(machine, size, stride);
  };
  // A tensor is written once and read about twice. Causal attention skips half of its count.
  const double computing = (rank.product_flops / machine.product_flops) +
                           (rank.attention_flops / 2 / machine.attention_flops) +
                           (3 * rank.written_bytes / machine.memory_rate);
  const int shards = layout.fsdp * layout.cp;
  // Async tensor parallelism sends behind the GEMMs, on all their pieces but one.
  const double hidden =
      std::min(static_cast<double>(rank.tp_bytes_in_pieces) / rate_in_group(machine, layout.tp, 1),
               rank.product_flops / machine.product_flops * kShareOfGemmsBesideTp *
                   (layout.tp - 1) / layout.tp);
  const double in_line = computing + sending(kTp, layout.tp, 1) - (machine.is_gpu ? hidden : 0) +
                         sending(kCp, layout.cp, layout.tp) +
                         all_to_all_seconds(rank, layout, machine);
  const double beside =
      (2 * static_cast<double>(rank.fsdp_bytes_copied) / machine.memory_rate) +
      sending(kFsdp, shards, layout.tp) + sending(kDdp, layout.ddp, shards * layout.tp) +
      sending(kPp, layout.pp, layout.world_size() / layout.pp) +
      (static_cast<double>(rank.fsdp_collectives) * (shards - 1) * machine.hop_seconds);
  // A CPU sends with the cores that compute. On a GPU, a little of what overlaps always shows.
  const double busy = in_line / (1 - bubble);
  const double overlapped =
      machine.is_gpu ? std::max(busy, beside) + (0.1 * std::min(busy, beside)) : busy + beside;
  constexpr double kOptimizerBytesEach = 34;
  return overlapped + whole_matrix_seconds(rank, layout, machine) +
         (kOptimizerBytesEach * static_cast<double>(rank.own_parameters) / machine.memory_rate);
}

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

std::vector<int> divisors(int number, int most) {
  std::vector<int> found;
  for (int divisor = 1; divisor <= std::min(number, most); ++divisor) {
    if (number % divisor == 0) found.push_back(divisor);
  }
  return found;
}

/// Within what is ever worth while: tensor parallelism stays inside a machine, and replicas shard
/// over at least one.
std::vector<Layout> candidates(int world_size, const Machine& machine) {
  constexpr int kMostStages = 16;
  constexpr int kMostContextRanks = 8;
  std::vector<Layout> layouts;
  for (const int tp : divisors(world_size, machine.ranks_per_machine)) {
    for (const int pp : divisors(world_size / tp, kMostStages)) {
      for (const int cp : divisors(world_size / tp / pp, kMostContextRanks)) {
        const int rest = world_size / tp / pp / cp;
        for (const int fsdp : divisors(rest, rest)) {
          if (fsdp > 1 && fsdp < rest && fsdp * cp * tp < machine.ranks_per_machine) continue;
          layouts.push_back({.pp = pp, .ddp = rest / fsdp, .fsdp = fsdp, .cp = cp, .tp = tp});
        }
      }
    }
  }
  return layouts;
}

/// Those that deal the experts out evenly, the largest first. For a dense model that is only 1.
std::vector<int> expert_degrees(const Layout& layout, int64_t experts) {
  const auto common = static_cast<int>(std::gcd(experts, layout.fsdp * layout.cp * layout.tp));
  std::vector<int> degrees = divisors(common, common);
  std::ranges::reverse(degrees);
  return degrees;
}

/// Returns nothing if it does not suit the sizes, or does not fit.
std::optional<Estimate> try_layout(Config config, const Layout& layout, const Machine& machine) {
  layout.write_to(config);
  try {
    if (config.training.global_batch_size != -1) fit_batch(config, layout);
    resolve_layout(config, layout.world_size());
  } catch (const InputError&) {
    return std::nullopt;
  }
  Estimate estimate = Estimate::of(config, machine);
  if (!estimate.fits && std::exchange(config.activation_checkpoint.mode, "full") != "full")
    estimate = Estimate::of(config, machine);
  return estimate.fits ? std::optional(std::move(estimate)) : std::nullopt;
}

StepCounts count_step(const Config& config, c10::ScalarType dtype, bool rehearses) {
  MetaLedger::get();
  const Layout layout = Layout::of(config);
  const auto model = build_trained_model(config);
  parallel::World world = imaginary_world(layout.world_size());
  const parallel::Layouts layouts = split_units(*model, config, world);
  const parallel::PipelinePlan pipeline = plan_pipeline(config, *model);
  const Batches batches = Batches::of_step(config, 0);
  const bool defers =
      std::ranges::count(pipeline.schedule.actions[0], parallel::Action::Kind::kBackwardWeights,
                         &parallel::Action::kind) > 0;
  const auto optimizer = make_optimizer(config.optimizer);
  Replay replay{.rehearsal = {.model = model.get(),
                              .layouts = &layouts,
                              .world = &world,
                              .batch = batches.without_data(),
                              .dtype = dtype,
                              .seq_len = config.training.seq_len,
                              .tensor_degree = layout.tp,
                              .weight_gradients = defers ? nn::WeightGradients::kDeferred
                                                         : nn::WeightGradients::kNow},
                .pipeline = &pipeline,
                .fsdp = fsdp_options(config),
                .shard_degree = layout.fsdp * layout.cp,
                .replicas = layout.ddp,
                .passes = batches.passes(),
                .on_gpu = config.job.device == "cuda",
                .optimizer = optimizer.get(),
                .rehearses = rehearses};
  replay.fsdp.compute = dtype;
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
  MetaLedger::get();
  const Layout layout = Layout::of(config);
  const auto model = build_trained_model(config);
  parallel::World world = imaginary_world(layout.world_size());
  const parallel::Layouts layouts = split_units(*model, config, world);
  const Rehearsal rehearsal{.model = model.get(),
                            .layouts = &layouts,
                            .world = &world,
                            .batch = Batches::of_validation(config, 0, samples).without_data(),
                            .dtype = dtype,
                            .seq_len = config.validation.seq_len,
                            .tensor_degree = layout.tp};
  // As at the launch, a registered family's code is not run on meta tensors.
  if (chosen_entry(config.model) != nullptr) return stream_bytes(rehearsal, 0);
  int64_t peak = 0;
  const std::vector<int> kinds = first_of_each_kind(rehearsal);
  for (int unit = 0; unit < model->unit_count(); ++unit) {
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
  // An allocator leaves gaps.
  constexpr double kUsableShare = 0.95;
  estimate.fits = estimate.memory_bytes <= kUsableShare * machine.memory_bytes;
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

std::vector<Estimate> search_layouts(const Config& config, int world_size, const Machine& machine) {
  const auto model = build_trained_model(config);
  const std::vector<nn::MixtureOfExperts*> sparse = nn::expert_layers(*model);
  const int64_t experts = sparse.empty() ? 1 : sparse.front()->router().rule().experts;
  const auto float32_weights = static_cast<double>(4 * model->parameter_count());
  std::vector<Estimate> fitting;
  const auto add = [&](Layout layout, int ep) {
    layout.ep = ep;
    if (auto estimate = try_layout(config, layout, machine))
      fitting.push_back(std::move(*estimate));
  };
  const auto rank = [&] {
    std::ranges::stable_sort(fitting, std::greater(), &Estimate::tokens_per_second);
  };
  // First with the largest ep, which takes the least memory. Then the best get each other one.
  for (const Layout& layout : candidates(world_size, machine)) {
    if (float32_weights * layout.ddp / world_size < machine.memory_bytes)
      add(layout, expert_degrees(layout, experts).front());
  }
  rank();
  constexpr size_t kRefined = 12;
  for (size_t i = 0, count = std::min(kRefined, fitting.size()); i < count; ++i) {
    const Layout layout = Layout::of(fitting[i].config);
    for (const int ep : expert_degrees(layout, experts)) {
      if (ep != layout.ep) add(layout, ep);
    }
  }
  rank();
  return fitting;
}

}  // namespace meshtrain::trainer
