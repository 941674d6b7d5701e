#include "apps/train/race.h"

#include <algorithm>
#include <cstring>
#include <iostream>

#include "apps/train/compare_output.h"
#include "apps/train/race/lineup.h"
#include "apps/train/ranks.h"
#include "apps/train/stop_signal.h"
#include "diagnostics/error.h"
#include "io/folder_lock.h"
#include "job/format.h"

namespace meshtrain::app {
namespace {

/// Returns the steps of the run that the file describes, whatever the command line cuts them to.
int64_t steps_in_file(const CompareOptions& options, const std::string& config_text) {
  std::vector<job::Override> others = options.overrides;
  std::erase_if(others, [](const job::Override& one) { return one.key == "training.steps"; });
  return job::parse_config(config_text, options.runs[0], others, {}, options.registry).run.steps;
}

/// Refuses a race in which no layout can start.
void check_some_entry_starts(const std::vector<Entry>& entries) {
  if (!std::ranges::all_of(entries, [](const Entry& one) { return one.refusal.has_value(); }))
    return;
  std::set<std::string> causes;
  std::vector<std::string> lines;
  for (const Entry& entry : entries) {
    const std::string cause = entry.refusal.value_or("");
    if (!causes.insert(cause).second) continue;
    lines.push_back(concat("--layout ", io::Path(entry.config.run.dump_folder).filename().string(),
                           ": ", cause));
  }
  throw InputError(join(lines, ". "));
}

/// A run that is live in one of the folders would take the ranks' cores or GPUs too.
void check_folders_are_free(const std::vector<Entry>& entries) {
  for (const Entry& entry : entries) {
    const std::string& folder = entry.config.run.dump_folder;
    if (entry.refusal || !std::filesystem::is_directory(folder)) continue;
    try {
      const io::FolderLock lock(folder);
    } catch (const io::FolderLock::Busy&) {
      throw InputError("another run is using ", folder,
                       ". Stop it, or choose another job.dump_folder");
    }
  }
}

void warn_of_handicap(const Entry& entry, const Log& log) {
  const job::MeshKeys& mesh = entry.config.mesh;
  const std::string& name = entry.config.run.dump_folder;
  if (entry.refusal) {
    log.warn(name, " will not run: ", *entry.refusal);
  } else if (const int64_t count = mesh.local_batch_size / mesh.micro_batch();
             count < mesh.pipeline_parallel_degree) {
    log.warn(name, " has ", counted(count, "micro-batch", "micro-batches"), " for a pipeline of ",
             mesh.pipeline_parallel_degree, " ranks, so it idles. It needs a larger local batch, ",
             "within training.global_batch_size = ", entry.config.data.global_batch_size);
  }
}

std::string cause_of(const parallel::Outcome& outcome) {
  if (!outcome.error.empty()) return outcome.error;
  if (outcome.status <= 128) return concat("its ranks ended with status ", outcome.status);
  const int number = outcome.status - 128;
  return concat("a rank was stopped by signal ", number, " (", strsignal(number), ")");
}

/// The folder of a run that has failed is not read, since it may hold an earlier race's metrics.
report::RunLog result_of(const Entry& entry, const std::optional<std::string>& failure,
                         const Log& log) {
  const std::string& folder = entry.config.run.dump_folder;
  report::RunLog run{.name = folder, .failure = failure};
  try {
    if (!failure) run = read_run_and_config(folder, log);
  } catch (const Error& error) {
    run.failure = error.what();
  }
  if (run.failure && !entry.refusal) log.warn(folder, " failed: ", *run.failure);
  run.flags = entry.flags;
  if (entry.estimate) run.estimated_job_wps = entry.estimate->job_tokens_per_second();
  return run;
}

/// Returns what calibrates `plan`: the runs of the config's own model that had the most ranks here.
std::string measured_in(const report::Comparison& comparison, const std::vector<Entry>& entries) {
  const planner::Machine* machine = nullptr;
  std::vector<planner::TimedLayout> timed;
  for (const report::RunSummary& run : comparison.runs) {
    const Entry& entry = entries[run.place_given];
    if (!entry.estimate || !run.speed.job_wps || entry.changes_training) continue;
    if (machine == nullptr || entry.machine->ranks_per_machine > machine->ranks_per_machine) {
      machine = entry.machine;
      timed.clear();
    }
    if (entry.machine == machine)
      timed.push_back({.estimate = &*entry.estimate, .job_wps = *run.speed.job_wps});
  }
  return machine == nullptr ? "" : planner::Calibration::of_runs(*machine, timed).to_json();
}

int run_entries(const CompareOptions& options, const std::vector<Entry>& entries,
                parallel::Crew& crew, const Log& log) {
  check_some_entry_starts(entries);
  check_folders_are_free(entries);
  for (const Entry& entry : entries) warn_of_handicap(entry, log);
  const auto stop_signal = watch_for_stop(/*second_interrupt_kills=*/true);
  std::vector<report::RunLog> runs;
  for (const Entry& entry : entries) {
    std::optional<std::string> failure = entry.refusal;
    if (!failure && crew.stop_request(stop_signal) == 0) {
      std::cerr << concat("layout ", runs.size() + 1, " of ", entries.size(), ": ",
                          printable(entry.config.run.dump_folder), "\n");
      const parallel::Outcome outcome = crew.run(job::Layout::of(entry.config.mesh).world_size(),
                                                 job::to_toml(entry.config), stop_signal);
      if (outcome.status != 0) failure = cause_of(outcome);
    }
    if (const int request = crew.stop_request(stop_signal)) {
      log.warn("the race is stopped after ", runs.size(), " of ",
               counted(std::ssize(entries), "layout"));
      return 128 + request;
    }
    runs.push_back(result_of(entry, failure, log));
  }
  const report::Comparison comparison = report::compare_runs(std::move(runs), options.tolerance);
  return publish_comparison(options, comparison, measured_in(comparison, entries));
}

}  // namespace

int run_race(const CompareOptions& options) {
  std::vector<LayoutOption> layouts;
  layouts.reserve(options.layouts.size());
  for (const std::string& text : options.layouts) layouts.push_back(LayoutOption::parse(text));
  const PlaceInCrew place = place_in_crew(options);
  if (options.search && place.takes_any_number)
    throw InputError("--search needs the number of ranks, as in --nproc 8");
  const Log log = place.member.launch.rank == 0 ? Log::console(true) : Log();
  const std::string text = job::read_config_text(options.runs[0]);
  const job::Config given =
      job::parse_config(text, options.runs[0], options.overrides, log, options.registry);

  // The leader alone plans, so that all machines run the same layouts with the same keys.
  const auto lead = [&](parallel::Crew& crew) {
    check_page_is_free(options);
    std::set<std::string> pinned;
    for (const job::Override& one : options.overrides) pinned.insert(one.key);
    const auto ranks_here = [&](int world_size) { return crew.ranks_here(world_size); };
    Lineup lineup(given, pinned, {.count = crew.ranks(), .on_this_machine = ranks_here});
    if (options.search) lineup.search(steps_in_file(options, text));
    lineup.add(layouts);
    return run_entries(options, lineup.entries(), crew, log);
  };
  return run_in_crew(place.member,
                     {.comm = given.comm, .rank_command = {"meshtrain", "train"}, .lead = lead});
}

}  // namespace meshtrain::app
