#include <iostream>

#include "apps/train/commands.h"
#include "apps/train/compare/checkpoints.h"
#include "apps/train/compare/layout_runs.h"
#include "apps/train/compare/page.h"
#include "apps/train/compare/tables.h"
#include "diagnostics/error.h"
#include "io/outputs.h"
#include "trainer/report/metrics.h"

namespace meshtrain::app {
namespace {

io::Outputs::Rule rule_for_page(const std::vector<std::string>& runs, bool force) {
  io::Outputs::Rule rule{.is_ours = is_our_page, .force = force};
  for (const std::string& name : runs) {
    const io::Path run = name;
    rule.inputs.insert(rule.inputs.end(), {run, run / trainer::kMetricsFile, run / "config.toml",
                                           run.parent_path() / "config.toml"});
  }
  return rule;
}

void check(const CompareOptions& options) {
  const bool has_config = lowercase(options.runs.front()).ends_with(".toml");
  const size_t fewest = options.html.empty() && !options.json ? 2 : 1;
  if (options.layouts.empty() ? has_config || options.runs.size() < fewest
                              : options.runs.size() != 1 || options.layouts.size() < 2) {
    throw InputError(
        "compare takes two or more runs, one run with --html, "
        "or one config with two or more --layout options");
  }
  if (options.layouts.empty() && !options.overrides.empty()) {
    throw InputError("--", options.overrides[0].key, " sets a config's key, so it needs --layout");
  }
  if (options.tolerance && !(*options.tolerance >= 0))
    throw InputError("--tolerance must be at least 0");
  if (std::filesystem::is_directory(options.html)) {
    throw InputError("--html is ", options.html, ", a folder; it must name a file");
  }
}

int compare_checkpoints(const CompareOptions& options) {
  for (const std::string& path : options.runs) {
    if (!names_checkpoint(path))
      throw InputError(path,
                       " is not a checkpoint, as another is. Give checkpoints alone, or runs");
  }
  if (options.runs.size() < 2) throw InputError("compare takes two or more checkpoints");
  if (!options.html.empty()) throw InputError("--html draws runs, and these are checkpoints");
  const auto comparison = CheckpointComparison::of(options.runs, options.tolerance);
  std::cout << (options.json ? comparison.as_json() : comparison.as_text());
  return comparison.passes() ? 0 : kFailed;
}

}  // namespace

int run_compare(const CompareOptions& options) {
  check(options);
  if (std::ranges::any_of(options.runs, names_checkpoint)) return compare_checkpoints(options);
  if (!options.html.empty())
    io::Outputs(rule_for_page(options.runs, options.force)).check(options.html);
  const Log log = Log::console(true);
  std::vector<std::string> paths =
      options.layouts.empty() ? options.runs : std::vector<std::string>();
  if (!options.layouts.empty()) {
    const trainer::Config config = options.load_config(options.runs[0], options.overrides, log);
    for (const trainer::Config& own : configs_for_layouts(config, options.layouts)) {
      const parallel::Outcome outcome = run_layout(own);
      if (!outcome.error.empty()) print_error(own.job.dump_folder + ": " + outcome.error);
      if (outcome.status != 0) return outcome.status;
      paths.push_back(own.job.dump_folder);
    }
  }
  std::vector<RunLog> logs;
  logs.reserve(paths.size());
  for (const std::string& path : paths) logs.push_back(read_run(path, log));
  const Comparison comparison = compare_runs(std::move(logs), options.tolerance);
  std::cout << (options.json ? as_json(comparison) : as_text(comparison));
  if (!options.html.empty()) {
    io::Outputs page(rule_for_page(paths, options.force));
    page.add(options.html, as_page(comparison));
    page.publish();
  }
  return comparison.passes() ? 0 : kFailed;
}

}  // namespace meshtrain::app
