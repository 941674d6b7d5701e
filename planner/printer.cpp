#include "planner/printer.h"

#include <iomanip>
#include <nlohmann/json.hpp>

#include "checkpoint/manifest.h"
#include "device/gpu.h"
#include "device/gpu_models.h"
#include "job/pipeline_plan.h"
#include "planner/step_time.h"
#include "report/table.h"
#include "trainer/parallel_model.h"

namespace meshtrain::planner {
namespace {

using OrderedJson = nlohmann::ordered_json;

/// torchtitan's slowest published speed for Llama 3 8B on H100s, over our estimate for that run.
constexpr double kPublishedShare = 5762.0 / 10153;

/// Returns how many of the run's steps have each global batch.
std::map<int64_t, int64_t> steps_by_batch(const job::BatchSizes& sizes, int64_t all_steps) {
  std::map<int64_t, int64_t> steps;
  int64_t from = 1;
  int64_t batch = sizes.global;
  for (const auto& [first_step, next_batch] : sizes.changes) {
    const int64_t next = std::min(first_step, all_steps + 1);
    steps[batch] += next - from;
    from = next;
    batch = next_batch;
  }
  steps[batch] += all_steps + 1 - from;
  return steps;
}

/// What a full run takes, without its validations, checkpoints and restarts.
struct Budget {
  Budget(const Estimate& estimate, const Machine& machine, int64_t steps) {
    const job::StepSpec& spec = estimate.spec;
    const job::BatchSizes& sizes = spec.mesh.batch;
    for (const auto& [batch, count] : steps_by_batch(sizes, steps)) {
      double seconds = estimate.step_seconds;
      if (batch != sizes.global) {
        const job::StepSpec stage =
            spec.on_mesh(spec.mesh.keys, {.seq_len = sizes.seq_len, .global = batch},
                         spec.mesh.layout.world_size());
        seconds = Estimate::of(stage, machine).step_seconds;
      }
      tokens += static_cast<double>(count) * static_cast<double>(batch * sizes.seq_len);
      days += static_cast<double>(count) * seconds / 86400;
    }
    rank_hours = 24 * days * spec.mesh.layout.world_size();
    const auto model = trainer::build_transformed(spec);
    const auto optimizer = spec.optimizer.make();
    for (const nn::Variable* variable : model->variables())
      checkpoint_bytes += 4 * variable->numel();
    for (const nn::Parameter* parameter : model->parameters()) {
      checkpoint_bytes += std::llround(
          optimizer_state_bytes(*optimizer, *parameter, static_cast<double>(parameter->numel())));
    }
  }

  double tokens = 0;
  double days = 0;
  double rank_hours = 0;
  int64_t checkpoint_bytes = 0;  ///< The weights and the optimizer's state.
};

double gib(auto bytes) { return static_cast<double>(bytes) / 0x1p30; }

OrderedJson gib_by_kind(const RankStep& stage, const Estimate& estimate) {
  OrderedJson json;
  for (size_t kind = 0; kind < kMemoryKinds; ++kind)
    json[kMemoryKindNames.at(kind)] = gib(stage.at_peak.at(kind));
  json["runtime"] = gib(estimate.runtime_bytes);
  return json;
}

/// What one pipeline rank holds and takes.
struct StageSummary {
  StageSummary(const Estimate& estimate, const Machine& machine, int rank)
      : layers(job::describe_stages(estimate.spec.mesh.pipeline, rank)),
        step(&estimate.counts.stages.at(rank)),
        busy_seconds(seconds_of(*step, /*bubble=*/0, estimate.spec.mesh.layout, machine)),
        memory_gib(gib(static_cast<double>(step->peak_bytes()) + estimate.runtime_bytes)) {}

  std::string layers;
  const RankStep* step;
  double busy_seconds;
  double memory_gib;
};

OrderedJson stages_as_json(const Estimate& estimate, const Machine& machine) {
  OrderedJson stages;
  for (int rank = 0; rank < estimate.spec.mesh.layout.pp; ++rank) {
    const StageSummary stage(estimate, machine, rank);
    stages.push_back({{"layers", stage.layers},
                      {"estimated_busy_seconds", stage.busy_seconds},
                      {"memory_gib", stage.memory_gib},
                      {"memory_gib_by_kind", gib_by_kind(*stage.step, estimate)}});
  }
  return stages;
}

std::string stages_as_text(const Estimate& estimate, const Machine& machine) {
  if (estimate.spec.mesh.layout.pp == 1) return "";
  report::TextTable table{{"", "stage", "busy s", "GiB", "", "layers"}};
  for (int rank = 0; rank < estimate.spec.mesh.layout.pp; ++rank) {
    const StageSummary stage(estimate, machine, rank);
    table.push_back({"", concat(rank), fixed(stage.busy_seconds, 3), fixed(stage.memory_gib, 2), "",
                     stage.layers});
  }
  return "pipeline stages:\n" + report::aligned(table, {-2, -5, 10, 9, -2, -1});
}

OrderedJson as_json(const Estimate& estimate, const Machine& machine, int64_t steps) {
  const job::Layout& layout = estimate.spec.mesh.layout;
  OrderedJson json{{"parameters", estimate.counts.parameters},
                   {"active_parameters", estimate.counts.active_parameters},
                   {"flops_per_token", estimate.counts.flops_per_token},
                   {"layout",
                    {{"pp", layout.pp},
                     {"ddp", layout.ddp},
                     {"fsdp", layout.fsdp},
                     {"cp", layout.cp},
                     {"tp", layout.tp}}},
                   {"global_batch_size", estimate.spec.mesh.batch.global},
                   {"device", machine.name},
                   {"memory_gib", gib(estimate.memory_bytes)},
                   {"fits", estimate.fits}};
  // A script may compare a dense model's layout as a whole.
  if (estimate.spec.model.has_experts)
    json["layout"].update({{"ep", layout.ep}, {"etp", layout.etp}});
  json["memory_gib_by_kind"] = gib_by_kind(estimate.counts.fullest(), estimate);
  for (size_t axis = 0; axis < kAxisCount; ++axis) {
    json["bytes_sent"][report::kAxes.at(axis).name] = estimate.counts.most_sent().at(axis);
  }
  if (layout.pp > 1) {
    json["stages"] = stages_as_json(estimate, machine);
    json["module_fqns_per_model_part"] =
        job::modules_by_stage(estimate.spec.mesh.pipeline, *estimate.spec.model.build());
  }
  json.update({{"pipeline_bubble", estimate.counts.bubble},
               {"estimated_step_seconds", estimate.step_seconds},
               {"estimated_wps", estimate.tokens_per_second},
               {"estimated_mfu", estimate.mfu}});
  const Budget budget(estimate, machine, steps);
  json.update({{"tokens", budget.tokens},
               {"estimated_days", budget.days},
               {machine.is_gpu ? "estimated_gpu_hours" : "estimated_rank_hours", budget.rank_hours},
               {"checkpoint_gib", gib(budget.checkpoint_bytes)},
               {"calibrated", machine.is_calibrated}});
  if (machine.is_gpu && !machine.speed) {
    json["at_published_speed"] = {{"wps", kPublishedShare * estimate.tokens_per_second},
                                  {"mfu", kPublishedShare * estimate.mfu},
                                  {"days", budget.days / kPublishedShare},
                                  {"gpu_hours", budget.rank_hours / kPublishedShare}};
  }
  for (const auto& [unit, cause] : estimate.counts.uncosted) json["unpriced_units"].push_back(unit);
  return json;
}

/// Spells a value as in "0.035", "2.4" and "1,250".
std::string rounded(double value) {
  return value < 100 ? concat(std::setprecision(2 + (value < 10 ? 0 : 1)), value)
                     : with_commas(std::llround(std::min(value, 1e18)));
}

std::string describe_budget(const Estimate& estimate, const Machine& machine, int64_t steps) {
  const Budget budget(estimate, machine, steps);
  const auto range = [&](double fast) {
    return rounded(fast) +
           (machine.is_gpu && !machine.speed ? " to " + rounded(fast / kPublishedShare) : "");
  };
  std::string text = concat("the run: ", counted(steps, "step"), " and ",
                            with_commas(std::llround(std::min(budget.tokens, 1e18))),
                            " tokens take ", range(budget.days), " days, or ",
                            range(budget.rank_hours), machine.is_gpu ? " GPU-hours" : " rank-hours",
                            ". A checkpoint has ", byte_size(budget.checkpoint_bytes), "\n");
  if (machine.speed) {
    const bool is_timed = machine.speed_by_layout.contains(estimate.spec.mesh.layout);
    return concat(text, "The speed is scaled to what compare measured for ",
                  is_timed ? "this layout" : "other layouts or another model", ".\n");
  }
  if (!machine.is_gpu) return text;
  return concat(
      text, "Nobody has measured this speed: meshtrain has not run on a GPU. It follows from ",
      machine.is_calibrated ? "the rates that check\nmeasured"
                            : "assumed shares of the\ndata sheet",
      ". Budget for the slow end, ",
      with_commas(std::llround(kPublishedShare * estimate.tokens_per_second)), " tokens/s and ",
      fixed(kPublishedShare * estimate.mfu, 0),
      "% MFU, which is scaled to torchtitan's published figures.\n",
      machine.is_calibrated ? ""
                            : "To use your cluster's rates, pass the output of `meshtrain check "
                              "--json` to --calibrate.\n");
}

/// Lists the peak memory by kind, and the traffic by axis.
std::string describe_bytes(const Estimate& estimate) {
  report::TextTable memory;
  for (size_t kind = 0; kind < kMemoryKinds; ++kind)
    memory.push_back(
        {"", kMemoryKindNames.at(kind), byte_size(estimate.counts.fullest().at_peak.at(kind))});
  memory.push_back({"", "runtime", byte_size(std::llround(estimate.runtime_bytes))});
  report::TextTable traffic;
  for (size_t axis = 0; axis < kAxisCount; ++axis) {
    if (const int64_t bytes = estimate.counts.most_sent().at(axis); bytes > 0)
      traffic.push_back({"", report::kAxes.at(axis).name, byte_size(bytes)});
  }
  const std::vector widths{-2, -14};
  return concat(report::aligned(memory, widths),
                estimate.spec.mesh.layout.world_size() > 1 ? "sent by a rank in a step:\n" : "",
                report::aligned(traffic, widths));
}

std::vector<std::string> ranking_row(const Estimate& estimate) {
  const job::MeshSpec& mesh = estimate.spec.mesh;
  job::MeshKeys keys = mesh.keys;
  const io::Keys spelled = io::Keys::of(keys);
  const bool is_selective = keys.recompute == job::Recompute::kSelective;
  return {mesh.layout.describe(),
          mesh.layout.pp > 1 ? spelled.text("parallelism.pipeline_parallel_schedule") : "-",
          spelled.text("activation_checkpoint.mode") +
              (is_selective ? " " + keys.selective_ac_option : ""),
          concat(keys.local_batch_size),
          concat(mesh.batch.global),
          fixed(gib(estimate.memory_bytes), 1),
          with_commas(std::llround(estimate.tokens_per_second)),
          fixed(estimate.mfu, 0) + "%"};
}

}  // namespace

std::string Printer::text(const Estimate& estimate) const {
  const models::ModelKeys& model = estimate.spec.model.keys;
  const job::MeshSpec& mesh = estimate.spec.mesh;
  const StepCounts& counts = estimate.counts;
  std::string lines = concat(
      "model: ", model.name, model.flavor.empty() ? "" : " ", model.flavor, ", ",
      with_commas(counts.parameters), " parameters, ",
      counts.active_parameters < counts.parameters
          ? with_commas(counts.active_parameters) + " of them active, "
          : "",
      with_commas(counts.flops_per_token), " FLOPs per token\n", "layout: ", mesh.layout.describe(),
      " on ", machine.name, ", in ", checkpoint::dtype_name(machine.dtype), "; ",
      counted(mesh.batch.global, "sample"), " of ", mesh.batch.seq_len, " tokens a step\n",
      "estimated peak memory over the ranks: ", fixed(gib(estimate.memory_bytes), 2), " GiB of ",
      fixed(gib(machine.memory_bytes), 2),
      estimate.fits ? "\n" : ", which does not fit. Try --search\n");
  lines += describe_bytes(estimate) + stages_as_text(estimate, machine);
  lines += concat("pipeline bubble: ", fixed(100 * counts.bubble, 1),
                  "%\nestimated step time: ", fixed(estimate.step_seconds, 2), " s, or ",
                  with_commas(std::llround(estimate.tokens_per_second)), " tokens/s a rank and ",
                  fixed(estimate.mfu, 0), "% MFU\n");
  lines += describe_budget(estimate, machine, steps);
  for (const auto& [unit, cause] : counts.uncosted) {
    lines += concat("not priced: ", unit, " and the units like it, which cannot run without data (",
                    cause, "). Their activations and traffic come on top\n");
  }
  return lines;
}

std::string Printer::json(const Estimate& estimate) const {
  return as_json(estimate, machine, steps).dump() + "\n";
}

std::string Printer::text(const std::vector<Estimate>& ranking) const {
  constexpr size_t kShown = 10;
  report::TextTable table{{"layout", "schedule", "checkpointing", "local batch", "global batch",
                           "GiB", "tokens/s", "MFU"}};
  for (size_t i = 0; i < std::min(kShown, ranking.size()); ++i)
    table.push_back(ranking_row(ranking[i]));
  const job::MeshSpec& best = ranking.at(0).spec.mesh;
  return concat(text(ranking[0]), "\nThe best layout by estimate, and others that fit:\n",
                report::aligned(table, {-34, -17, -14, 13, 13, 13, 13, 13}), "\nFor the first, on ",
                best.layout.world_size(), " ranks, add:\n  ", flags_for(best), "\n");
}

std::string Printer::json(const std::vector<Estimate>& ranking) const {
  OrderedJson candidates;
  for (const Estimate& one : ranking)
    candidates.emplace_back(as_json(one, machine, steps))["flags"] = flags_for(one.spec.mesh);
  OrderedJson best = candidates.at(0);
  best["candidates"] = std::move(candidates);
  return best.dump() + "\n";
}

std::vector<std::string> stage_lines(const job::StepSpec& spec, int ranks_on_this_machine) {
  if (spec.mesh.layout.pp == 1) return {};
  // A share of the step depends little on the rates, so any GPU can stand in for an unknown one.
  const bool is_unknown = spec.compute.device == job::DeviceKind::kCuda &&
                          !device::find_gpu_model(device::gpu_properties(0).name);
  const Machine machine = Machine::named(is_unknown ? "a100" : "auto", spec.compute,
                                         ranks_on_this_machine, ranks_on_this_machine);
  const Estimate estimate = Estimate::of(spec, machine, UnitCode::kRunIfDeclared);
  const bool is_whole =
      runs_units(UnitCode::kRunIfDeclared, spec) && estimate.counts.uncosted.empty();
  std::vector<std::string> lines;
  for (int rank = 0; rank < spec.mesh.layout.pp; ++rank) {
    const StageSummary stage(estimate, machine, rank);
    lines.push_back(concat("pipeline stage ", rank, " (", stage.layers, "): by estimate busy for ",
                           fixed(100 * stage.busy_seconds / estimate.step_seconds, 0),
                           "% of a step, with ", is_whole ? "" : "at least ",
                           byte_size(stage.step->peak_bytes()), " of tensors"));
  }
  return lines;
}

}  // namespace meshtrain::planner
