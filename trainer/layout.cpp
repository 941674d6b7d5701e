#include "trainer/layout.h"

#include <array>
#include <charconv>
#include <numeric>

#include "diagnostics/error.h"
#include "parallel/context/context_parallel.h"
#include "parallel/pipeline/partition.h"
#include "parallel/pipeline/simulator.h"
#include "trainer/model_sizes.h"

namespace meshtrain::trainer {
namespace {

using parallel::ScheduleKind;

struct Degree {
  const char* name;
  const char* mesh_dimension;
  const char* key;
  int Layout::* in_layout;
  int64_t Config::Parallelism::* in_config;
};

#define MESHTRAIN_DEGREE(name, dimension, key) \
  Degree { #name, dimension, #key, &Layout::name, &Config::Parallelism::key }
constexpr std::array kDegrees{
    MESHTRAIN_DEGREE(pp, "pp", pipeline_parallel_degree),
    MESHTRAIN_DEGREE(ddp, "dp_replicate", data_parallel_replicate_degree),
    MESHTRAIN_DEGREE(fsdp, "dp_shard", data_parallel_shard_degree),
    MESHTRAIN_DEGREE(cp, "cp", context_parallel_degree),
    MESHTRAIN_DEGREE(tp, "tp", tensor_parallel_degree),
};
constexpr int64_t kMostRanks = 1 << 20;

void resolve_shard_degree(Config::Parallelism& degrees, int world_size) {
  int64_t product = 1;
  std::vector<std::string> given;
  for (const Degree& degree : kDegrees) {
    const int64_t value = degrees.*degree.in_config;
    if (value <= 1) continue;
    product = std::min(product * value, kMostRanks + 1);
    given.push_back(concat("parallelism.", degree.key, " = ", value));
  }
  const bool fills = degrees.data_parallel_shard_degree == -1;
  if (fills ? world_size % product != 0 : world_size != product) {
    throw InputError(
        given.empty() ? "parallelism.data_parallel_shard_degree = 1" : join(given, " x "),
        " needs ", fills ? "a multiple of " : "", product, " ranks, but the run has ", world_size,
        ". Use --nproc ", product, ", or change the degrees");
  }
  if (fills) degrees.data_parallel_shard_degree = world_size / product;
}

void check_sequence_and_heads(const Config& config, const Layout& layout, int64_t seq_len,
                              const char* key) {
  if (layout.cp > 1 && seq_len % (int64_t{2} * layout.cp) != 0) {
    throw InputError(key, " is ", seq_len,
                     "; with parallelism.context_parallel_degree = ", layout.cp,
                     " it must be a multiple of ", 2 * layout.cp);
  }
  const int64_t heads = sizes_of(config.model).n_heads;
  const auto works = [&](int64_t tp) { return heads % tp == 0 && seq_len / layout.cp % tp == 0; };
  if (works(layout.tp)) return;
  std::vector<int64_t> working;
  for (int64_t tp = 1; tp <= heads; ++tp) {
    if (works(tp)) working.push_back(tp);
  }
  throw InputError("parallelism.tensor_parallel_degree is ", layout.tp,
                   "; it must divide both model.n_heads = ", heads, " and ", key,
                   layout.cp > 1 ? " / cp" : "", " = ", seq_len / layout.cp,
                   ". These degrees would work: ", join(working));
}

void resolve_batch(Config& config, const Layout& layout) {
  Config::Training& training = config.training;
  const int64_t covered = training.local_batch_size * layout.data_parallel();
  if (training.global_batch_size == -1) training.global_batch_size = covered;
  if (training.global_batch_size % covered != 0) {
    throw InputError("training.global_batch_size is ", training.global_batch_size,
                     "; it must be a multiple of ", covered,
                     ", which is training.local_batch_size = ", training.local_batch_size,
                     " times ", layout.data_parallel(), " data-parallel ranks");
  }
  if (training.local_batch_size % micro_batch_size(config) != 0) {
    throw InputError("parallelism.pipeline_parallel_microbatch_size is ", micro_batch_size(config),
                     "; it must divide training.local_batch_size = ", training.local_batch_size);
  }
}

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

std::function<nn::Keep(int)> recomputation(const Config::ActivationCheckpoint& settings) {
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

Layout Layout::parse(const std::string& text) {
  const auto refusal = [&] {
    return InputError("the layout \"", text,
                      "\" must name degrees of pp, ddp, fsdp, cp and tp, as in fsdp=2,tp=2");
  };
  Layout layout;
  std::string plain = lowercase(text);
  std::erase(plain, ' ');
  std::istringstream items(plain);
  for (std::string item; std::getline(items, item, ',');) {
    const std::string name = item.substr(0, item.find('='));
    const auto* degree = std::ranges::find(kDegrees, name, &Degree::name);
    int value = 0;
    std::from_chars(item.data() + std::min(item.size(), name.size() + 1), item.data() + item.size(),
                    value);
    if (degree == kDegrees.end() || value < 1 || item != concat(name, "=", value) ||
        layout.*degree->in_layout != 1 || int64_t{value} * layout.world_size() > kMostRanks) {
      throw refusal();
    }
    layout.*degree->in_layout = value;
  }
  if (plain.empty()) throw refusal();
  return layout;
}

Layout Layout::of(const Config& config) {
  Layout layout;
  for (const Degree& degree : kDegrees) {
    layout.*degree.in_layout = static_cast<int>(config.parallelism.*degree.in_config);
  }
  return layout;
}

void Layout::write_to(Config& config) const {
  for (const Degree& degree : kDegrees)
    config.parallelism.*degree.in_config = this->*degree.in_layout;
}

parallel::DeviceMesh Layout::mesh() const {
  std::vector<parallel::DeviceMesh::Axis> axes;
  axes.reserve(kDegrees.size());
  for (const Degree& degree : kDegrees) {
    axes.push_back({.name = degree.mesh_dimension, .size = this->*degree.in_layout});
  }
  return parallel::DeviceMesh(axes);
}

std::string Layout::describe() const {
  std::vector<std::string> parts;
  for (const Degree& degree : kDegrees) {
    if (this->*degree.in_layout > 1)
      parts.push_back(concat(degree.name, "=", this->*degree.in_layout));
  }
  return parts.empty() ? "1 rank" : join(parts, ",");
}

void resolve_layout(Config& config, int world_size) {
  resolve_shard_degree(config.parallelism, world_size);
  const Layout layout = Layout::of(config);
  check_sequence_and_heads(config, layout, config.training.seq_len, "training.seq_len");
  if (config.validation.enable) {
    check_sequence_and_heads(config, layout, config.validation.seq_len, "validation.seq_len");
  }
  resolve_batch(config, layout);
  fsdp_options(config);
  parallel::simulate(plan_pipeline(config, *build_model(config.model)).schedule);
}

void fit_batch(Config& config, const Layout& layout) {
  Config::Training& training = config.training;
  if (training.global_batch_size % layout.data_parallel() != 0) {
    throw InputError("training.global_batch_size is ", training.global_batch_size,
                     "; it must be a multiple of the ", layout.data_parallel(),
                     " data-parallel ranks");
  }
  const int64_t per_rank = training.global_batch_size / layout.data_parallel();
  while (per_rank % training.local_batch_size != 0) --training.local_batch_size;
  int64_t& micro_batch = config.parallelism.pipeline_parallel_microbatch_size;
  micro_batch = std::gcd(micro_batch, training.local_batch_size);
}

int64_t micro_batch_size(const Config& config) {
  return config.parallelism.pipeline_parallel_degree > 1
             ? config.parallelism.pipeline_parallel_microbatch_size
             : config.training.local_batch_size;
}

parallel::Layouts split_units(nn::Model& model, const Config& config, parallel::World& world) {
  const parallel::DeviceMesh mesh = Layout::of(config).mesh();
  parallel::Layouts layouts = parallel::apply_plan(
      models::find_family(config.model.name).plan(sizes_of(config.model)), model, world,
      mesh.slice({"tp"}), !config.parallelism.disable_loss_parallel);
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
                                .keep = recomputation(config.activation_checkpoint)};
  // A pipeline's micro-batches are too small to pay for a gather each.
  if (policy == "never" || config.parallelism.pipeline_parallel_degree > 1) {
    options.reshard = parallel::Reshard::kNever;
  }
  if (policy == "always") options.reshard = parallel::Reshard::kAlways;
  return options;
}

}  // namespace meshtrain::trainer
