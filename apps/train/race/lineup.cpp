#include "apps/train/race/lineup.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "device/gpu.h"
#include "device/gpu_models.h"
#include "diagnostics/error.h"
#include "job/format.h"
#include "job/resolve.h"
#include "job/resumed_config.h"
#include "planner/memory_check.h"
#include "planner/search.h"
#include "report/compare/comparison.h"
#include "trainer/hardware.h"

namespace meshtrain::app {
namespace {

constexpr const char* kLocalBatchKey = "training.local_batch_size";
/// The name of a machine that stands in for a GPU which the planner does not know.
constexpr const char* kUnknownGpu = "unknown GPU";

/// Writes into the config what the weights that it starts from decide, since the ranks read it as a
/// file in which every key is given. Returns its step.
job::StepSpec resolve_for_race(job::Config& config) {
  config = job::with_inherited_keys(config, job::find_starting_point(config, {}));
  models::ModelSpec model = job::resolve_model_without_data(config);
  // Rounding to bfloat16, and dropout that differs by mesh, would hide a fault in a user's model.
  if (std::ranges::count(job::Registry::built_in().families, model.keys.name,
                         &models::Family::name) == 0) {
    config.compute.mixed_precision_param = c10::kFloat;
    config.compute.dropout = false;
  }
  return job::resolve_step(config, std::move(model));
}

/// Returns the global batch that `train` would take on the ranks of the largest layout, or its
/// smallest multiple that each layout can split.
int64_t batch_for_all(const job::Config& common, std::vector<LayoutOption> options, int ranks) {
  constexpr int64_t kBeyondAnyBatch = int64_t{1} << 40;
  std::erase_if(options, [&](const LayoutOption& option) {
    return option.layout.world_size() > ranks || option.sets("training.global_batch_size");
  });
  int most_ranks = 1;
  for (const LayoutOption& option : options)
    most_ranks = std::max(most_ranks, option.layout.world_size());
  int64_t global = job::batch_sizes_at_start(common, most_ranks).global;
  for (const LayoutOption& option : options) {
    const int64_t local = option.sets(kLocalBatchKey)
                              ? job::with_overrides(common, option.keys).mesh.local_batch_size
                              : 1;
    const int64_t taken = local * option.layout.data_parallel();
    const int64_t factor = taken / std::gcd(global, taken);
    if (factor <= kBeyondAnyBatch / global) global *= factor;
  }
  return global;
}

planner::Machine planned_machine(const job::ComputeKeys& compute, int ranks_here) {
  if (compute.device == job::DeviceKind::kCpu)
    return planner::Machine::named("cpu", compute, ranks_here, ranks_here);
  const device::GpuProperties gpu = device::gpu_properties(0);
  const bool is_known = device::find_gpu_model(gpu.name).has_value();
  planner::Machine machine =
      planner::Machine::named(is_known ? gpu.name : "a100", compute, ranks_here, ranks_here);
  if (!is_known) machine.name = kUnknownGpu;
  const int sharers = compute.share_gpu ? ((ranks_here - 1) / device::gpu_count()) + 1 : 1;
  machine.memory_bytes = static_cast<double>(gpu.memory_bytes) / sharers;
  return machine;
}

std::array<bool, 7> axes_in_use(const planner::Estimate& estimate) {
  const job::Layout& layout = estimate.spec.mesh.layout;
  return {layout.pp > 1, layout.ddp > 1, layout.fsdp > 1, layout.cp > 1,
          layout.tp > 1, layout.ep > 1,  layout.etp > 1};
}

template <class Prepare>
void note_refusal(Entry& entry, const Prepare& prepare) {
  try {
    prepare();
  } catch (const InputError& error) {
    entry.refusal = error.what();
  }
}

}  // namespace

// The planner errs by the axis, in what each one's traffic and overlap cost. So the best layout of
// each set of axes comes before the second best of any.
std::vector<planner::Estimate> shortlist_of(const std::vector<planner::Estimate>& ranking) {
  constexpr size_t kMostLayouts = 4;
  constexpr double kLeastShareOfBest = 0.5;
  std::vector<size_t> places;
  std::set<std::array<bool, 7>> seen;
  for (const bool wants_new_axes : {true, false}) {
    for (size_t place = 0; place < ranking.size() && places.size() < kMostLayouts; ++place) {
      const planner::Estimate& one = ranking[place];
      if (one.tokens_per_second < kLeastShareOfBest * ranking[0].tokens_per_second) break;
      if (wants_new_axes ? seen.insert(axes_in_use(one)).second
                         : std::ranges::count(places, place) == 0)
        places.push_back(place);
    }
  }
  // Agreement takes two runs.
  if (places.size() == 1 && ranking.size() > 1) places.push_back(1);
  std::ranges::sort(places);
  std::vector<planner::Estimate> chosen;
  chosen.reserve(places.size());
  for (const size_t place : places) chosen.push_back(ranking[place]);
  return chosen;
}

Lineup::Lineup(job::Config given, std::set<std::string> pinned, RanksAtHand ranks)
    : given_(std::move(given)),
      pinned_(std::move(pinned)),
      ranks_(std::move(ranks)),
      common_(given_) {
  common_.checkpoint.enable = false;
  common_.metrics.log_freq = 1;
  // A traced step is slower by an amount that differs between layouts.
  if (!pinned_.contains("profiling.enable_profiling")) common_.profiling.enable_profiling = false;
  if (!pinned_.contains("profiling.enable_memory_snapshot"))
    common_.profiling.enable_memory_snapshot = false;
  common_.data.global_batch_size = job::batch_sizes_at_start(common_).global;
}

void Lineup::search(int64_t planned_steps) {
  // The winner must suit the run that `train` makes of the config, with its saves and validation.
  const job::BatchSizes batch = job::batch_sizes_at_start(given_, ranks_.count);
  job::Config planned = common_;
  job::StepSpec step = resolve_for_race(planned);
  step.saves_in_background = job::resolve_step(given_, step.model).saves_in_background;
  const planner::Machine& machine = machine_for(planned.compute, ranks_.count);
  step.compute.device = machine.device();
  // This names the cause, where a search would only find that no layout suits.
  job::check_bitwise(step);
  const std::vector<planner::Estimate> ranking =
      planner::search_layouts(step, given_.mesh, batch, ranks_.count, machine,
                              planner::Pins::of(pinned_), planner::UnitCode::kRunIfDeclared);
  if (ranking.empty()) {
    throw InputError("no layout of ", counted(ranks_.count, "rank"), " suits these sizes at a ",
                     "global batch of ", batch.global, ", and fits in the ",
                     fixed(machine.memory_bytes / 0x1p30, 1), " GiB of each. Change the number ",
                     "of ranks or training.global_batch_size, or lower training.seq_len");
  }
  common_.data.global_batch_size = batch.global;
  shorten_runs(planned_steps);
  for (const planner::Estimate& estimate : shortlist_of(ranking)) {
    const LayoutOption option{.layout = estimate.spec.mesh.layout};
    Entry& entry = enter(option);
    note_refusal(entry, [&] {
      resolve_for_race(entry.config);
      settle(entry, option, estimate);
    });
  }
}

void Lineup::shorten_runs(int64_t planned_steps) {
  constexpr int64_t kSearchSteps = 7;  // two to warm up, and five that are timed
  int64_t& steps = common_.run.steps;
  // The runs are the first steps of the real one, so their rates are those of its schedule.
  if (!common_.schedule.total_steps)
    common_.schedule.total_steps = std::max({planned_steps, steps, int64_t{1}});
  if (!pinned_.contains("training.steps"))
    steps = std::min(steps, job::find_starting_point(common_, {}).state.step + kSearchSteps);
  if (!pinned_.contains("validation.enable")) common_.validation.enable = false;
  if (!pinned_.contains("metrics.mlflow_uri")) common_.metrics.mlflow_uri.clear();
}

void Lineup::add(const std::vector<LayoutOption>& options) {
  const size_t first = entries_.size();
  for (const LayoutOption& option : options) enter(option);
  const int64_t global = common_.data.global_batch_size != -1
                             ? common_.data.global_batch_size
                             : batch_for_all(common_, options, ranks_.count);
  for (size_t index = 0; index < options.size(); ++index) {
    Entry& entry = entries_[first + index];
    if (entry.config.data.global_batch_size == -1) entry.config.data.global_batch_size = global;
    note_refusal(entry, [&] { tune(entry, options[index]); });
  }
}

Entry& Lineup::enter(const LayoutOption& option) {
  Entry entry{.changes_training =
                  std::ranges::any_of(option.keys, report::changes_training, &job::Override::key)};
  try {
    entry.config = job::with_overrides(common_, option.keys, Log::console(true));
  } catch (const InputError& error) {
    throw InputError("--layout ", option.layout.describe(), ": ", error.what());
  }
  option.layout.write_to(entry.config.mesh);
  const std::string folder = io::Path(common_.run.dump_folder) / option.folder_name();
  std::string& name = entry.config.run.dump_folder = folder;
  const auto has_name = [&](const Entry& other) { return other.config.run.dump_folder == name; };
  for (int use = 2; std::ranges::any_of(entries_, has_name); ++use) name = concat(folder, "-", use);
  return entries_.emplace_back(std::move(entry));
}

void Lineup::tune(Entry& entry, const LayoutOption& option) {
  const int world_size = option.layout.world_size();
  if (world_size > ranks_.count) {
    throw InputError("it needs ", world_size, " ranks, and the race has ", ranks_.count,
                     ". Start more, as with --nproc");
  }
  job::Config& config = entry.config;
  job::StepSpec step = resolve_for_race(config);
  const planner::Machine& machine = machine_for(config.compute, world_size);
  step.compute.device = machine.device();
  const job::BatchSizes batch = job::batch_sizes_of(config);
  std::set<std::string> pinned = pinned_;
  for (const job::Override& own : option.keys) pinned.insert(own.key);
  // One local batch cannot suit every data-parallel degree, so the command line's is a limit.
  if (pinned.contains(kLocalBatchKey) && !option.sets(kLocalBatchKey)) {
    const job::MeshKeys fitted = job::fit_batch(config.mesh, batch, option.layout);
    config.mesh.local_batch_size = fitted.local_batch_size;
    if (!option.sets("parallelism.pipeline_parallel_microbatch_size"))
      config.mesh.pipeline_parallel_microbatch_size = fitted.pipeline_parallel_microbatch_size;
  }
  settle(entry, option,
         planner::tune_layout(step, config.mesh, batch, machine, planner::Pins::of(pinned)));
}

/// Puts the entry on the estimate's mesh, and refuses it if `train` would.
void Lineup::settle(Entry& entry, const LayoutOption& option, planner::Estimate estimate) {
  const job::MeshSpec& mesh = estimate.spec.mesh;
  const int world_size = mesh.layout.world_size();
  job::Config& config = entry.config;
  config = job::with_mesh(std::move(config), mesh);
  const auto check_memory = [&](const job::StepSpec& step, int64_t validation_samples) {
    planner::check_memory(step, validation_samples, ranks_.on_this_machine(world_size));
  };
  // The written config names a family, which must be the one that stored weights choose.
  config.model.name = job::resolve_job(config, world_size, {}, check_memory).step.model.keys.name;
  // The flags are for the file alone, so they repeat what the command line says of the mesh.
  std::set<std::string> repeated = pinned_;
  std::erase_if(repeated, [](const std::string& key) {
    return !key.starts_with("parallelism.") && !key.starts_with("activation_checkpoint.") &&
           !key.ends_with("_batch_size");
  });
  entry.flags = job::flags_between(
      given_, job::with_mesh(job::with_overrides(given_, option.keys), mesh), repeated);
  const planner::Machine& machine = machine_for(config.compute, world_size);
  if (machine.name == kUnknownGpu) return;
  entry.machine = &machine;
  entry.estimate = std::move(estimate);
}

const planner::Machine& Lineup::machine_for(const job::ComputeKeys& compute, int world_size) {
  job::ComputeKeys keys = compute;
  keys.device = job::resolve_device(keys.device);
  const int ranks_here = ranks_.on_this_machine(world_size);
  const std::tuple key(trainer::planned_dtype(keys, keys.device == job::DeviceKind::kCuda),
                       keys.device, ranks_here);
  if (!machines_.contains(key)) machines_.emplace(key, planned_machine(keys, ranks_here));
  return machines_.at(key);
}

}  // namespace meshtrain::app
