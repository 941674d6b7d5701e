#include "trainer/setup/parallelize.h"

#include <charconv>

#include "diagnostics/error.h"
#include "parallel/context/context_parallel.h"
#include "parallel/pipeline/partition.h"
#include "trainer/setup/bitwise.h"
#include "trainer/setup/layout.h"
#include "trainer/setup/model_sizes.h"
#include "trainer/setup/registry.h"

namespace meshtrain::trainer {
namespace {

using parallel::ScheduleKind;

ScheduleKind schedule_kind(const Config::Parallelism& settings) {
  const std::string& name = settings.pipeline_parallel_schedule;
  if (settings.pipeline_parallel_degree == 1 || name == "1F1B") return ScheduleKind::k1F1B;
  if (name == "GPipe") return ScheduleKind::kGPipe;
  return name == "ZBVZeroBubble" ? ScheduleKind::kZeroBubbleV : ScheduleKind::kInterleaved1F1B;
}

int stages_per_rank(const Config::Parallelism& settings, int units) {
  const ScheduleKind kind = schedule_kind(settings);
  const int64_t ranks = settings.pipeline_parallel_degree;
  const int usual = kind == ScheduleKind::kGPipe || kind == ScheduleKind::k1F1B ? 1 : 2;
  const std::optional<int64_t> layers = settings.pipeline_parallel_layers_per_stage;
  if (ranks == 1 || !layers) return usual;
  const int64_t stages = (units + *layers - 1) / *layers;
  const bool any_number = kind == ScheduleKind::kInterleaved1F1B;
  if (any_number ? stages % ranks != 0 : stages != usual * ranks) {
    throw InputError("parallelism.pipeline_parallel_layers_per_stage = ", *layers, " makes ",
                     stages, " stages of ", units - 2, " layers, the embedding and the head. ",
                     settings.pipeline_parallel_schedule, " on ", ranks, " ranks needs ",
                     any_number ? concat("a multiple of ", ranks) : concat(usual * ranks),
                     ". Change the key, or leave it unset");
  }
  return static_cast<int>(stages / ranks);
}

std::function<nn::Keep(int)> activation_checkpointing(
    const Config::ActivationCheckpoint& settings) {
  const auto always = [](nn::Keep keep) { return [keep](int) { return keep; }; };
  if (settings.mode == "none") return always(nn::Keep::kEverything);
  if (settings.mode == "full") return always(nn::Keep::kInput);
  const std::string option = lowercase(settings.selective_ac_option);
  if (option == "op") return always(nn::Keep::kCostlyOutputs);
  int interval = -1;
  std::from_chars(option.data(), option.data() + option.size(), interval);
  if (interval < 0 || concat(interval) != option) {
    throw InputError("activation_checkpoint.selective_ac_option is \"",
                     settings.selective_ac_option, R"("; it must be "op" or a number of layers)");
  }
  return [interval](int block) {
    return interval == 0 || (block + 1) % interval == 0 ? nn::Keep::kInput : nn::Keep::kEverything;
  };
}

}  // namespace

parallel::Layouts split_units(nn::Model& model, const Config& config, parallel::World& world) {
  const parallel::DeviceMesh mesh = Layout::of(config).mesh();
  parallel::Layouts layouts = parallel::apply_plan(
      family_of(config.model).plan(sizes_of(config.model)), model, world, mesh.slice({"tp"}),
      !config.parallelism.disable_loss_parallel,
      config.parallelism.enable_async_tensor_parallel ? parallel::TensorTraffic::kOverlapped
                                                      : parallel::TensorTraffic::kWhole,
      Layout::of(config).expert_mesh(), bitwise_pieces(config));
  parallel::apply_context_parallel(model, parallel::group_of(world, mesh.slice({"cp"}), "cp"),
                                   config.parallelism.context_parallel_rotate_method == "alltoall"
                                       ? parallel::ContextMethod::kRing
                                       : parallel::ContextMethod::kAllGather);
  return layouts;
}

parallel::PipelinePlan plan_pipeline(const Config& config, const nn::Model& model) {
  const int ranks = Layout::of(config).pp;
  const int per_rank = stages_per_rank(config.parallelism, model.unit_count());
  if (ranks * per_rank > model.unit_count()) {
    throw InputError("parallelism.pipeline_parallel_degree = ", ranks, " with the schedule ",
                     config.parallelism.pipeline_parallel_schedule, " makes ", ranks * per_rank,
                     " stages. model.n_layers = ", model.unit_count() - 2,
                     ", the embedding and the head fill at most ", model.unit_count());
  }
  std::vector<int64_t> costs(model.unit_count());
  for (int unit = 0; unit < model.unit_count(); ++unit) {
    costs[unit] = model.unit(unit).flops_per_token(config.training.seq_len);
  }
  const auto micro_batches =
      static_cast<int>(config.training.local_batch_size / micro_batch_size(config));
  return {.schedule = parallel::make_schedule(schedule_kind(config.parallelism), ranks, per_rank,
                                              micro_batches),
          .stages = parallel::partition_by_cost(costs, ranks * per_rank)};
}

parallel::FsdpOptions fsdp_options(const Config& config) {
  const std::string& policy = config.parallelism.fsdp_reshard_after_forward;
  parallel::FsdpOptions options{.prefetch = config.parallelism.fsdp_prefetch,
                                .keep = activation_checkpointing(config.activation_checkpoint)};
  // A pipeline's micro-batches are too small to pay for a gather each.
  if (policy == "never" || config.parallelism.pipeline_parallel_degree > 1) {
    options.reshard = parallel::Reshard::kNever;
  }
  if (policy == "always") options.reshard = parallel::Reshard::kAlways;
  return options;
}

}  // namespace meshtrain::trainer
