#include <algorithm>
#include <iostream>

#include "apps/train/commands.h"
#include "apps/train/compare_output.h"
#include "apps/train/race.h"
#include "diagnostics/error.h"
#include "report/compare/checkpoints.h"

namespace meshtrain::app {
namespace {

bool asks_for_race(const CompareOptions& options) {
  return options.search || !options.layouts.empty();
}

void check_compare_options(const CompareOptions& options) {
  const bool has_config = lowercase(options.runs.front()).ends_with(".toml");
  const size_t fewest = options.html.empty() && !options.json ? 2 : 1;
  if (asks_for_race(options) ? options.runs.size() != 1
                             : has_config || options.runs.size() < fewest) {
    throw InputError(
        "compare takes two or more runs, one run with --html, "
        "or one config with --layout or --search");
  }
  if (options.tolerance && !(*options.tolerance >= 0))
    throw InputError("--tolerance must be at least 0");
  if (asks_for_race(options)) return;
  if (!options.overrides.empty()) {
    throw InputError("--", options.overrides[0].key,
                     " sets a config's key, so it needs --layout or --search");
  }
  if (options.nproc || options.nnodes || options.node_rank)
    throw InputError(
        "--nproc, --nnodes and --node-rank start ranks, so they need --layout or --search");
}

int compare_checkpoints(const CompareOptions& options) {
  for (const std::string& path : options.runs) {
    if (!report::names_checkpoint(path))
      throw InputError(path,
                       " is not a checkpoint, as another is. Give checkpoints alone, or runs");
  }
  if (options.runs.size() < 2) throw InputError("compare takes two or more checkpoints");
  if (!options.html.empty()) throw InputError("--html draws runs, and these are checkpoints");
  const auto comparison = report::CheckpointComparison::of(options.runs, options.tolerance);
  std::cout << (options.json ? comparison.as_json() : comparison.as_text());
  return comparison.passes() ? 0 : kFailed;
}

}  // namespace

int run_compare(const CompareOptions& options) {
  check_compare_options(options);
  if (asks_for_race(options)) return run_race(options);
  if (std::ranges::any_of(options.runs, report::names_checkpoint))
    return compare_checkpoints(options);
  check_page_is_free(options);
  const Log log = Log::console(true);
  std::vector<report::RunLog> logs;
  logs.reserve(options.runs.size());
  for (const std::string& path : options.runs) logs.push_back(read_run_and_config(path, log));
  return publish_comparison(options, report::compare_runs(std::move(logs), options.tolerance));
}

}  // namespace meshtrain::app
