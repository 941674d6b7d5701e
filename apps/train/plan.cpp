#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>

#include "apps/train/commands.h"
#include "checkpoint/manifest.h"
#include "trainer/config/format.h"
#include "trainer/planning/budget.h"
#include "trainer/planning/calibration.h"
#include "trainer/setup/bitwise.h"
#include "trainer/setup/experts.h"
#include "trainer/setup/job.h"
#include "trainer/setup/resolve_layout.h"

namespace meshtrain::app {
namespace {

using OrderedJson = nlohmann::ordered_json;
using trainer::Config;
using trainer::Estimate;
using trainer::Layout;
using trainer::Machine;

double gib(auto bytes) { return static_cast<double>(bytes) / 0x1p30; }

/// What to add to the config and its overrides to get that layout.
std::string flags_for(const Config& given, Config chosen) {
  chosen.job.device = given.job.device;
  std::vector<std::string> flags;
  for (auto [key, before, now] : trainer::differences(given, chosen)) {
    std::erase(now, '"');
    flags.push_back(concat("--", key, "=", now));
  }
  return join(flags, " ");
}

OrderedJson as_json(const Estimate& estimate, const Machine& machine) {
  const Layout layout = Layout::of(estimate.config);
  OrderedJson json{{"parameters", estimate.counts.parameters},
                   {"active_parameters", estimate.counts.active_parameters},
                   {"flops_per_token", estimate.counts.flops_per_token},
                   {"layout",
                    {{"pp", layout.pp},
                     {"ddp", layout.ddp},
                     {"fsdp", layout.fsdp},
                     {"cp", layout.cp},
                     {"tp", layout.tp}}},
                   {"global_batch_size", estimate.config.training.global_batch_size},
                   {"device", machine.name},
                   {"memory_gib", gib(estimate.memory_bytes)},
                   {"fits", estimate.fits}};
  // A script may compare a dense model's layout as a whole.
  if (trainer::has_experts(estimate.config.model))
    json["layout"].update({{"ep", layout.ep}, {"etp", layout.etp}});
  for (size_t kind = 0; kind < trainer::kMemoryKinds; ++kind) {
    json["memory_gib_by_kind"][trainer::kMemoryKindNames.at(kind)] =
        gib(estimate.counts.fullest().at_peak.at(kind));
  }
  json["memory_gib_by_kind"]["runtime"] = gib(estimate.runtime_bytes);
  for (size_t axis = 0; axis < trainer::kAxisCount; ++axis) {
    json["bytes_sent"][trainer::kAxes.at(axis).name] = estimate.counts.most_sent().at(axis);
  }
  json.update({{"pipeline_bubble", estimate.counts.bubble},
               {"estimated_step_seconds", estimate.step_seconds},
               {"estimated_wps", estimate.tokens_per_second},
               {"estimated_mfu", estimate.mfu}});
  const trainer::Budget budget(estimate, machine);
  json.update({{"tokens", budget.tokens},
               {"estimated_days", budget.days},
               {machine.is_gpu ? "estimated_gpu_hours" : "estimated_rank_hours", budget.rank_hours},
               {"checkpoint_gib", gib(budget.checkpoint_bytes)},
               {"calibrated", machine.is_calibrated}});
  if (machine.is_gpu) {
    constexpr double kShare = trainer::kPublishedShareOfEstimate;
    json["at_published_speed"] = {{"wps", kShare * estimate.tokens_per_second},
                                  {"mfu", kShare * estimate.mfu},
                                  {"days", budget.days / kShare},
                                  {"gpu_hours", budget.rank_hours / kShare}};
  }
  for (const auto& [unit, cause] : estimate.counts.unpriced) json["unpriced_units"].push_back(unit);
  return json;
}

void print_row(std::string_view name, const std::string& value) {
  std::cout << "  " << std::left << std::setw(14) << name << value << "\n";
}

/// As in "0.035", "2.4" and "1,250".
std::string rounded(double value) {
  return value < 100 ? concat(std::setprecision(2 + (value < 10 ? 0 : 1)), value)
                     : with_commas(std::llround(std::min(value, 1e18)));
}

void print_budget(const Estimate& estimate, const Machine& machine) {
  constexpr double kShare = trainer::kPublishedShareOfEstimate;
  const trainer::Budget budget(estimate, machine);
  const auto range = [&](double fast) {
    return rounded(fast) + (machine.is_gpu ? " to " + rounded(fast / kShare) : "");
  };
  std::cout << concat("the run: ", counted(estimate.config.training.steps, "step"), " and ",
                      with_commas(std::llround(std::min(budget.tokens, 1e18))), " tokens take ",
                      range(budget.days), " days, or ", range(budget.rank_hours),
                      machine.is_gpu ? " GPU-hours" : " rank-hours", ". A checkpoint has ",
                      byte_size(budget.checkpoint_bytes), "\n");
  if (!machine.is_gpu) return;
  std::cout << concat(
      "Nobody has measured this speed: meshtrain has not run on a GPU. It follows from ",
      machine.is_calibrated ? "the rates that check\nmeasured"
                            : "assumed shares of the\ndata sheet",
      ". Budget for the slow end, ", with_commas(std::llround(kShare * estimate.tokens_per_second)),
      " tokens/s and ", fixed(kShare * estimate.mfu, 0),
      "% MFU, which is scaled to torchtitan's published figures.\n",
      machine.is_calibrated ? ""
                            : "To use your cluster's rates, pass the output of `meshtrain check "
                              "--json` to --calibrate.\n");
}

void print(const Estimate& estimate, const Machine& machine) {
  const Config& config = estimate.config;
  const trainer::StepCounts& counts = estimate.counts;
  std::cout << concat(
      "model: ", config.model.name, config.model.flavor.empty() ? "" : " ", config.model.flavor,
      ", ", with_commas(counts.parameters), " parameters, ",
      counts.active_parameters < counts.parameters
          ? with_commas(counts.active_parameters) + " of them active, "
          : "",
      with_commas(counts.flops_per_token), " FLOPs per token\n",
      "layout: ", Layout::of(config).describe(), " on ", machine.name, ", in ",
      checkpoint::dtype_name(machine.dtype), "; ",
      counted(config.training.global_batch_size, "sample"), " of ", config.training.seq_len,
      " tokens a step\n",
      "estimated peak memory over the ranks: ", fixed(gib(estimate.memory_bytes), 2), " GiB of ",
      fixed(gib(machine.memory_bytes), 2),
      estimate.fits ? "\n" : ", which does not fit. Try --search\n");
  for (size_t kind = 0; kind < trainer::kMemoryKinds; ++kind) {
    print_row(trainer::kMemoryKindNames.at(kind), byte_size(counts.fullest().at_peak.at(kind)));
  }
  print_row("runtime", byte_size(std::llround(estimate.runtime_bytes)));
  if (Layout::of(config).world_size() > 1) std::cout << "sent by a rank in a step:\n";
  for (size_t axis = 0; axis < trainer::kAxisCount; ++axis) {
    if (const int64_t bytes = counts.most_sent().at(axis); bytes > 0)
      print_row(trainer::kAxes.at(axis).name, byte_size(bytes));
  }
  std::cout << concat("pipeline bubble: ", fixed(100 * counts.bubble, 1),
                      "%\nestimated step time: ", fixed(estimate.step_seconds, 2), " s, or ",
                      with_commas(std::llround(estimate.tokens_per_second)),
                      " tokens/s a rank and ", fixed(estimate.mfu, 0), "% MFU\n");
  print_budget(estimate, machine);
  for (const auto& [unit, cause] : counts.unpriced) {
    std::cout << concat("not priced: ", unit,
                        " and the units like it, which cannot run without data (", cause,
                        "). Their activations and traffic come on top\n");
  }
}

void print_ranking(const std::vector<Estimate>& ranking) {
  constexpr size_t kShown = 10;
  const auto line = [](const std::string& layout, const std::string& schedule,
                       const std::string& checkpointing, const auto&... cells) {
    std::cout << std::left << std::setw(34) << layout << std::setw(17) << schedule << std::setw(14)
              << checkpointing << std::right;
    ((std::cout << std::setw(13) << cells), ...) << "\n";
  };
  std::cout << "\nThe best layout by estimate, and others that fit:\n";
  line("layout", "schedule", "checkpointing", "local batch", "global batch", "GiB", "tokens/s",
       "MFU");
  for (size_t i = 0; i < std::min(kShown, ranking.size()); ++i) {
    const Estimate& one = ranking[i];
    const Config& config = one.config;
    const auto& [mode, option] = std::tie(config.activation_checkpoint.mode,
                                          config.activation_checkpoint.selective_ac_option);
    line(Layout::of(config).describe(),
         Layout::of(config).pp > 1 ? config.parallelism.pipeline_parallel_schedule : "-",
         mode == "selective" ? concat(mode, " ", option) : mode, config.training.local_batch_size,
         config.training.global_batch_size, fixed(gib(one.memory_bytes), 1),
         with_commas(std::llround(one.tokens_per_second)), fixed(one.mfu, 0) + "%");
  }
}

Machine machine_for(const PlanOptions& options, const Config& config, int world_size) {
  if (options.calibration.empty())
    return Machine::named(options.device, config, world_size, options.gpus_per_machine);
  const auto measured = trainer::Calibration::read(options.calibration);
  Machine machine = Machine::named(options.device == "auto" ? measured.device : options.device,
                                   config, world_size, options.gpus_per_machine);
  measured.apply_to(machine);
  return machine;
}

int search(const PlanOptions& options, const Config& config, int world_size,
           const Machine& machine) {
  const std::vector<Estimate> ranking = trainer::search_layouts(config, world_size, machine);
  if (ranking.empty()) {
    throw InputError("no layout of ", world_size, " ranks suits these sizes and fits in the ",
                     fixed(gib(machine.memory_bytes), 1),
                     " GiB of each. Change --world-size or training.global_batch_size, or lower "
                     "training.seq_len");
  }
  const std::string flags = flags_for(config, ranking[0].config);
  if (!options.json) {
    print(ranking[0], machine);
    print_ranking(ranking);
    std::cout << "\nFor the first, on " << world_size << " ranks, add:\n  " << flags << "\n";
    return 0;
  }
  OrderedJson json = as_json(ranking[0], machine);
  json["flags"] = flags;
  for (const Estimate& one : ranking) {
    json["candidates"].emplace_back(as_json(one, machine))["flags"] = flags_for(config, one.config);
  }
  std::cout << json << "\n";
  return 0;
}

}  // namespace

int run_plan(const PlanOptions& options) {
  const Log log = Log::console(true);
  Config config = options.load_config(options.config, options.overrides, log);
  trainer::resolve_model_without_data(config);
  trainer::resolve_experts(config, log);
  const int world_size = options.world_size.value_or(trainer::fewest_ranks(config.parallelism));
  const Machine machine = machine_for(options, config, world_size);
  // The search would only find that no layout suits.
  Config unsplit = config;
  Layout().write_to(unsplit);
  unsplit.job.device = machine.is_gpu ? "cuda" : "cpu";
  trainer::check_bitwise(unsplit);
  if (config.training.bitwise) config.job.device = "cpu";
  if (options.search) return search(options, config, world_size, machine);
  trainer::resolve_layout(config, world_size);
  const Estimate estimate = Estimate::of(config, machine);
  if (options.json) {
    std::cout << as_json(estimate, machine) << "\n";
  } else {
    print(estimate, machine);
  }
  return 0;
}

}  // namespace meshtrain::app
