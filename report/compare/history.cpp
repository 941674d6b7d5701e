#include "report/compare/history.h"

#include <algorithm>
#include <array>
#include <set>

#include "data/stages.h"
#include "diagnostics/error.h"
#include "report/launches.h"

namespace meshtrain::report {
namespace {

/// The spelled values of keys, and of what was recorded beside them.
using Settings = std::map<std::string, std::string>;

Settings recorded_by(const Launch& launch) {
  const LaunchData& data = launch.data;
  const auto or_none = [](const std::string& text) { return text.empty() ? "none" : text; };
  Settings recorded{{kTrainingData, contents_of(data.training)},
                    {kValidationData, or_none(contents_of(data.validation))},
                    {kTaskData, or_none(contents_of(data.tasks, "question"))},
                    {kBuild, launch.site.build.describe()}};
  if (!launch.start.resumes())
    recorded[kStartingWeights] = launch.start.hash.empty() ? "none" : "#" + launch.start.hash;
  return recorded;
}

Settings settings_of(const Phase& phase, bool is_first) {
  Settings settings;
  for (const auto& [key, value] : phase.config.keys) {
    // A resume takes no weights from outside the run, whatever its config says.
    if (is_first || !key.starts_with("checkpoint.initial_load")) settings[key] = value.shown();
  }
  settings.insert(phase.recorded.begin(), phase.recorded.end());
  settings.erase("job.dump_folder");
  return settings;
}

/// A launch that planned less far ahead than the last one has still trained its own steps alike,
/// unless its length shaped its learning rate. So it takes the last one's plans.
Settings settings_in_effect(const Phase& phase, const Phase& last, bool is_first) {
  Settings settings = settings_of(phase, is_first);
  if (&phase == &last) return settings;
  const Settings planned = settings_of(last, /*is_first=*/false);
  const auto take_plan = [&](const char* key) { settings[key] = planned.at(key); };
  const std::string& steps = settings.at("training.steps");
  std::string& schedule_steps = settings.at("lr_scheduler.total_steps");
  if (steps != planned.at("training.steps") && schedule_steps == io::Value().shown())
    schedule_steps = steps;
  take_plan("training.steps");
  const data::DataKeys ours = data::without_plans_after(phase.config.data, phase.last_step);
  const data::DataKeys theirs = data::without_plans_after(last.config.data, phase.last_step);
  if (ours.stages == theirs.stages) take_plan("training.stages");
  if (ours.skip_batches == theirs.skip_batches) take_plan("training.skip_batches");
  return settings;
}

/// Returns each key's values over the whole run.
Settings timelines_of(const RunLog& run) {
  if (run.phases.empty())
    return run.config ? settings_of({.config = *run.config}, /*is_first=*/true) : Settings();
  Settings timelines;
  Settings latest;
  for (const Phase& phase : run.phases) {
    const bool is_first = &phase == &run.phases.front();
    for (const auto& [key, value] : settings_in_effect(phase, run.phases.back(), is_first)) {
      if (!timelines.try_emplace(key, value).second && latest.at(key) != value)
        timelines[key] += concat(", then ", value, " from step ", phase.first_step);
      latest[key] = value;
    }
  }
  return timelines;
}

/// Returns the name under which launches record the hash of what the key points to, or null.
const char* hash_behind(const std::string& key) {
  constexpr std::array kOfTraining{"training.dataset_path", "training.sources",
                                   "model.tokenizer_path", "model.hf_assets_path"};
  if (key == "checkpoint.initial_load_path") return kStartingWeights;
  return std::ranges::find(kOfTraining, key) == kOfTraining.end() ? nullptr : kTrainingData;
}

bool is_hashed_throughout(const RunLog& run, const std::string& key) {
  const auto has_hash = [&](const Phase& phase) {
    return phase.recorded.contains(hash_behind(key));
  };
  return !run.phases.empty() && (hash_behind(key) == std::string_view(kStartingWeights)
                                     ? has_hash(run.phases.front())
                                     : std::ranges::all_of(run.phases, has_hash));
}

}  // namespace

void read_phases(RunLog& run, const ConfigParser& parse, const Log& log) {
  if (!run.config || !run.config->is_resolved) return;
  const io::Path folder = run.config_file.parent_path();
  const LaunchLog launches = LaunchLog::of_run(folder);
  const std::vector<LaunchSpan> spans = launches.spans();
  std::vector<Phase> phases;
  for (const LaunchSpan& span : spans) {
    if (span.config.empty()) continue;
    try {
      phases.push_back(
          {.first_step = span.from_step + 1,
           .last_step = span.last_step,
           .config = parse(span.config, (folder / kLaunchesFile).string()),
           .recorded = span.launch != nullptr ? recorded_by(*span.launch) : Settings()});
    } catch (const InputError& error) {
      log.warn(error.what(), ". The run is compared by its last config alone");
      return;
    }
  }
  // A release that keeps no record may have trained the run on.
  if (!phases.empty() && spans.back().last_step < run.last_step()) {
    phases.push_back({.first_step = spans.back().last_step + 1,
                      .last_step = run.last_step(),
                      .config = *run.config});
  }
  run.phases = std::move(phases);
}

bool names_hashed_input(const std::string& key) { return hash_behind(key) != nullptr; }

std::vector<Change> changes_in(const RunLog& run) {
  std::vector<Change> changes;
  Settings latest;
  for (const Phase& phase : run.phases) {
    for (const auto& [key, value] : settings_of(phase, latest.empty())) {
      std::string& before = latest.try_emplace(key, value).first->second;
      if (before != value)
        changes.push_back({.step = phase.first_step, .key = key, .before = before, .after = value});
      before = value;
    }
  }
  return changes;
}

std::vector<Event> change_events(const RunLog& run, size_t index) {
  std::vector<Event> events;
  for (const Change& change : changes_in(run)) {
    const std::string what = concat(change.key, " becomes ", change.after);
    if (!events.empty() && events.back().step == change.step) {
      events.back().what += "; " + what;
    } else {
      events.push_back({.step = change.step,
                        .what = concat("in ", run.name, ", ", what),
                        .is_stage = true,
                        .run = index});
    }
  }
  return events;
}

std::vector<DifferingKey> differing_keys(const std::vector<RunLog>& runs) {
  std::map<std::string, std::map<size_t, std::string>> by_key;
  for (size_t run = 0; run < runs.size(); ++run) {
    for (const auto& [key, timeline] : timelines_of(runs[run])) by_key[key][run] = timeline;
  }
  std::vector<DifferingKey> keys;
  for (const auto& [key, by_run] : by_key) {
    DifferingKey differing{.key = key,
                           .values = std::vector<std::string>(runs.size(), "-"),
                           .is_location = names_hashed_input(key)};
    std::set<std::string> distinct;
    for (const auto& [run, timeline] : by_run) {
      distinct.insert(differing.values[run] = timeline);
      differing.is_location = differing.is_location && is_hashed_throughout(runs[run], key);
    }
    if (distinct.size() > 1) keys.push_back(std::move(differing));
  }
  return keys;
}

std::optional<std::string> last_recorded(const RunLog& run, const std::string& name) {
  if (run.phases.empty() || !run.phases.back().recorded.contains(name)) return std::nullopt;
  return run.phases.back().recorded.at(name);
}

}  // namespace meshtrain::report
