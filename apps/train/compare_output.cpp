#include "apps/train/compare_output.h"

#include <iostream>

#include "diagnostics/error.h"
#include "io/outputs.h"
#include "job/format.h"
#include "job/layout.h"
#include "report/compare/page.h"
#include "report/compare/tables.h"
#include "report/launches.h"
#include "report/logger.h"

namespace meshtrain::app {
namespace {

io::Outputs::Rule rule_for_page(const std::vector<std::string>& runs, bool force) {
  io::Outputs::Rule rule{.is_ours = report::is_our_page, .force = force};
  for (const std::string& name : runs) {
    const io::Path run = name;
    rule.inputs.insert(rule.inputs.end(),
                       {run, run / report::kMetricsFile, run / report::kLaunchesFile,
                        run / "config.toml", run.parent_path() / "config.toml"});
  }
  return rule;
}

report::RunConfig parse_run_config(std::string_view toml, const std::string& origin) {
  const job::Config config = job::parse_saved_config(toml, origin);
  return {.keys = job::to_table(config),
          .data = config.data,
          .validation = config.validation,
          .layout = job::Layout::of(config.mesh).describe()};
}

}  // namespace

report::RunLog read_run_and_config(const io::Path& path, const Log& log) {
  report::RunLog run = report::read_run(path, log);
  const io::Path& file = run.config_file;
  if (file.empty()) return run;
  try {
    run.config = parse_run_config(job::read_config_text(file), file.string());
    run.config->is_resolved = job::is_resolved_config(file);
  } catch (const InputError& error) {
    // The tolerance and the ranking depend on a config of ours. Another trainer's can be left out.
    if (job::is_resolved_config(file)) throw;
    log.warn(error.what(), ". The run is compared without its config");
  }
  report::read_phases(run, parse_run_config, log);
  return run;
}

void check_page_is_free(const CompareOptions& options) {
  if (std::filesystem::is_directory(options.html))
    throw InputError("--html is ", options.html, ", a folder; it must name a file");
  if (!options.html.empty())
    io::Outputs(rule_for_page(options.runs, options.force)).check(options.html);
}

int publish_comparison(const CompareOptions& options, const report::Comparison& comparison,
                       const std::string& measured) {
  std::cout << (options.json ? as_json(comparison, measured) : as_text(comparison));
  if (!options.html.empty()) {
    std::vector<std::string> inputs = options.runs;
    for (const report::RunSummary& run : comparison.runs) inputs.push_back(run.log.name);
    io::Outputs page(rule_for_page(inputs, options.force));
    page.add(options.html, as_page(comparison));
    page.publish();
  }
  if (comparison.has_failure()) return kLayoutFailed;
  return comparison.passes() ? 0 : kFailed;
}

}  // namespace meshtrain::app
