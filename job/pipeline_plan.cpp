#include "job/pipeline_plan.h"

#include <algorithm>
#include <span>

#include "diagnostics/error.h"
#include "parallel/pipeline/partition.h"

namespace meshtrain::job {
namespace {

using parallel::ScheduleKind;
using parallel::UnitRange;

constexpr const char* kSpelledSplit = "parallelism.module_fqns_per_model_part";

std::string schedule_name(MeshKeys keys) {
  return io::Keys::of(keys).text("parallelism.pipeline_parallel_schedule");
}

/// A unit without a name, as the embedding and the head are, goes by its outermost modules.
std::vector<std::string> modules_of_unit(const nn::Model& model, int unit) {
  std::vector<std::string> names;
  for (const nn::Module* module : model.unit(unit).modules()) {
    const std::string& name = module->name();
    const auto holds = [&](const std::string& outer) {
      return name == outer || name.starts_with(outer + ".");
    };
    if (!name.empty() && std::ranges::none_of(names, holds)) names.push_back(name);
  }
  if (names.empty()) names.push_back(model.label_of(unit));
  return names;
}

/// Refuses `given` unless it has just the names of `expected`.
void check_lists_each_module(const std::vector<std::string>& given,
                             const std::vector<std::string>& expected) {
  for (const std::string& name : given) {
    const auto allowed = std::ranges::count(expected, name);
    if (allowed == 0) {
      constexpr size_t kShown = 3;
      const std::span all(expected);
      throw InputError(kSpelledSplit, " names \"", printable(name),
                       "\", which is not one of the model's parts: ",
                       all.size() > 2 * kShown
                           ? concat(join(all.first(kShown)), ", ..., ", join(all.last(kShown)))
                           : join(all));
    }
    if (std::ranges::count(given, name) > allowed)
      throw InputError(kSpelledSplit, " repeats ", name, ". A module belongs to one stage");
  }
  for (const std::string& name : expected) {
    if (std::ranges::count(given, name) < std::ranges::count(expected, name))
      throw InputError(kSpelledSplit, " skips ", name, ". Each module needs a stage");
  }
}

/// Refuses a stage that lacks one of the modules that run next. Their order within it is free.
void check_stage_runs_next(std::span<const std::string> names, std::span<const std::string> next) {
  const auto surplus_of = [](std::span<const std::string> some, std::span<const std::string> rest) {
    return std::ranges::find_if(some, [&](const std::string& name) {
      return std::ranges::count(some, name) > std::ranges::count(rest, name);
    });
  };
  if (std::ranges::is_permutation(names, next)) return;
  throw InputError(kSpelledSplit, " has ", *surplus_of(names, next), " before ",
                   *surplus_of(next, names), ". List the stages in the order in which they run");
}

std::vector<UnitRange> spelled_out_stages(const StageModules& stages, const nn::Model& model) {
  std::vector<std::string> expected;
  std::vector<int> unit_of;
  for (int unit = 0; unit < model.unit_count(); ++unit) {
    std::ranges::move(modules_of_unit(model, unit), std::back_inserter(expected));
    unit_of.resize(expected.size(), unit);
  }
  std::vector<std::string> given;
  for (const std::vector<std::string>& names : stages)
    given.insert(given.end(), names.begin(), names.end());
  check_lists_each_module(given, expected);
  std::vector<UnitRange> ranges;
  size_t next = 0;
  for (const std::vector<std::string>& names : stages) {
    if (names.empty()) throw InputError(kSpelledSplit, " leaves stage ", ranges.size(), " empty");
    check_stage_runs_next(names, std::span(expected).subspan(next, names.size()));
    if (next > 0 && unit_of[next - 1] == unit_of[next]) {
      throw InputError(kSpelledSplit, " parts ", expected[next - 1], " from ", expected[next],
                       ". They run as one unit, so put them in the same stage");
    }
    ranges.push_back({.begin = unit_of[next], .end = unit_of[next + names.size() - 1] + 1});
    next += names.size();
  }
  return ranges;
}

/// A model's length in layers, of which the embedding and the head count as some.
struct LayerCounts {
  LayerCounts(const SplitKeys& split, const nn::Model& model)
      : embedding(split.first_stage_less_layers.value_or(1)),
        blocks(model.unit_count() - 2),
        head(split.last_stage_less_layers.value_or(1)) {}

  [[nodiscard]] int64_t total() const { return embedding + blocks + head; }
  [[nodiscard]] std::string describe() const {
    const auto as = [](int64_t layers) { return layers == 1 ? "" : concat(" (as ", layers, ")"); };
    return concat(counted(blocks, "layer"), ", the embedding", as(embedding), " and the head",
                  as(head));
  }

  int64_t embedding;
  int64_t blocks;
  int64_t head;
};

/// Deals the layers out evenly, and what is left over to the first stages, as torchtitan does.
std::vector<UnitRange> stages_of_equal_layers(const LayerCounts& layers, int stages) {
  const int64_t each = layers.total() / stages;
  if (each == 0 || std::max(layers.embedding, layers.head) > each) {
    const bool is_first = layers.embedding >= layers.head;
    throw InputError("parallelism.pipeline_parallel_", is_first ? "first" : "last",
                     "_stage_less_layers is ", is_first ? layers.embedding : layers.head, ", but ",
                     layers.describe(), " give only ", counted(each, "layer"), " to each of ",
                     stages, " stages. ", each == 0 ? "Raise" : "Lower",
                     " it, or use fewer stages");
  }
  std::vector<UnitRange> ranges;
  int end = 0;
  for (int stage = 0; stage < stages; ++stage) {
    int64_t units = each + (stage < layers.total() % stages ? 1 : 0);
    if (stage == 0) units += 1 - layers.embedding;
    if (stage == stages - 1) units += 1 - layers.head;
    ranges.push_back({.begin = end, .end = end + static_cast<int>(units)});
    end = ranges.back().end;
  }
  return ranges;
}

int count_stages(const MeshKeys& keys, const nn::Model& model) {
  const ScheduleKind kind = keys.pipeline_parallel_schedule;
  const int64_t ranks = keys.pipeline_parallel_degree;
  const int64_t by_default =
      (kind == ScheduleKind::kGPipe || kind == ScheduleKind::k1F1B ? 1 : 2) * ranks;
  int64_t stages = by_default;
  std::string cause;
  if (!keys.split.modules.empty()) {
    stages = std::ssize(keys.split.modules);
    cause = concat(kSpelledSplit, " has ", counted(stages, "stage"));
  } else if (const std::optional<int64_t> each = keys.split.layers_per_stage) {
    const LayerCounts layers(keys.split, model);
    stages = std::max<int64_t>(1, (layers.total() + *each - 1) / *each);
    cause = concat("parallelism.pipeline_parallel_layers_per_stage = ", *each, " makes ",
                   counted(stages, "stage"), " of ", layers.describe());
  }
  const bool any_number = kind == ScheduleKind::kInterleaved1F1B;
  if (any_number ? stages % ranks != 0 : stages != by_default) {
    throw InputError(cause, ". ", schedule_name(keys), " on ", ranks, " ranks needs ",
                     any_number ? concat("a multiple of ", ranks) : concat(by_default),
                     ". Change the key, or leave it unset");
  }
  if (stages > model.unit_count()) {
    throw InputError("parallelism.pipeline_parallel_degree = ", ranks, " with the schedule ",
                     schedule_name(keys), " makes ", stages,
                     " stages. model.n_layers = ", model.unit_count() - 2,
                     ", the embedding and the head fill at most ", model.unit_count());
  }
  return static_cast<int>(stages);
}

std::vector<UnitRange> cut_stages(const MeshKeys& keys, const nn::Model& model, int64_t seq_len) {
  if (keys.pipeline_parallel_degree == 1) return {{.begin = 0, .end = model.unit_count()}};
  const SplitKeys& split = keys.split;
  const int stages = count_stages(keys, model);
  if (!split.modules.empty()) return spelled_out_stages(split.modules, model);
  if (split != SplitKeys()) return stages_of_equal_layers(LayerCounts(split, model), stages);
  std::vector<int64_t> costs(model.unit_count());
  for (int unit = 0; unit < model.unit_count(); ++unit)
    costs[unit] = model.unit(unit).flops_per_token(seq_len);
  return parallel::partition_by_cost(costs, stages);
}

}  // namespace

parallel::PipelinePlan plan_pipeline(const MeshKeys& keys, const nn::Model& model,
                                     int64_t seq_len) {
  const auto ranks = static_cast<int>(keys.pipeline_parallel_degree);
  std::vector<UnitRange> stages = cut_stages(keys, model, seq_len);
  const ScheduleKind kind = ranks > 1 ? keys.pipeline_parallel_schedule : ScheduleKind::k1F1B;
  const auto micro_batches = static_cast<int>(keys.local_batch_size / keys.micro_batch());
  const int per_rank = static_cast<int>(stages.size()) / ranks;
  return {.schedule = parallel::make_schedule(kind, ranks, per_rank, micro_batches),
          .stages = std::move(stages)};
}

std::optional<std::string> misfit_of_split(const MeshKeys& keys, const nn::Model& model) {
  if (keys.split == SplitKeys()) return std::nullopt;
  try {
    // The length moves the cuts between stages of equal FLOPs, but never makes a split unfit.
    cut_stages(keys, model, /*seq_len=*/1);
    return std::nullopt;
  } catch (const InputError& error) {
    return error.what();
  }
}

void check_modules_of_split(const MeshKeys& keys, const nn::Model& model) {
  if (keys.pipeline_parallel_degree > 1 && !keys.split.modules.empty())
    spelled_out_stages(keys.split.modules, model);
}

StageModules modules_by_stage(const parallel::PipelinePlan& plan, const nn::Model& model) {
  StageModules stages;
  for (const auto [begin, end] : plan.stages) {
    std::vector<std::string>& names = stages.emplace_back();
    for (int unit = begin; unit < end; ++unit)
      std::ranges::move(modules_of_unit(model, unit), std::back_inserter(names));
  }
  return stages;
}

std::string describe_stages(const parallel::PipelinePlan& plan, int pipeline_rank) {
  const int head = plan.stages.back().end - 1;
  std::vector<std::string> stages;
  for (const auto [begin, end] : plan.stages_of(pipeline_rank)) {
    const int first = std::max(begin, 1) - 1;
    const int last = std::min(end, head) - 2;
    std::vector<std::string> parts;
    if (begin == 0) parts.emplace_back("embedding");
    if (first == last) parts.push_back(concat("layer ", first));
    if (first < last) parts.push_back(concat("layers ", first, "-", last));
    if (end > head) parts.emplace_back("head");
    stages.push_back(join(parts));
  }
  return join(stages, "; ");
}

}  // namespace meshtrain::job
