#include "job/rollback.h"

#include <set>
#include <sstream>

#include "data/stages.h"
#include "job/format.h"
#include "job/parse.h"
#include "job/saved_config.h"
#include "report/file_sinks.h"
#include "report/launches.h"
#include "report/logger.h"

namespace meshtrain::job {
namespace {

namespace fs = std::filesystem;

/// Whether a key is one that someone changes to get past a spike. Paths, the run's length and the
/// mesh may differ when the same job is started again.
bool steers_past_spike(const std::string& key) {
  const std::set<std::string> sections{"training", "optimizer", "lr_scheduler", "moe"};
  const std::set<std::string> exceptions{"training.dataset_path", "training.token_cache",
                                         "training.steps", "training.local_batch_size"};
  return key == "debug.seed" ||
         (sections.contains(io::section_of(key)) && !exceptions.contains(key));
}

/// Another release may have recorded the settings in another order, and have quoted the names in a
/// table.
bool are_same_settings(const std::string& first, const std::string& second) {
  const auto entries = [](const std::string& settings) {
    std::set<std::string> all;
    std::istringstream lines(replaced(replaced(settings, "\"", ""), "; ", "\n"));
    for (std::string line; std::getline(lines, line);) all.insert(line);
    return all;
  };
  return entries(first) == entries(second);
}

/// Whether the config differs from that of a checkpoint only in what it plans for later steps.
bool only_plans_ahead(Config config, int64_t step) {
  try {
    const checkpoint::Reader reader = checkpoint_folder(config).open(step);
    Config saved = saved_config(reader, config.registry);
    if (config.data.global_batch_size == -1) saved.data.global_batch_size = -1;
    if (!config.given.contains("debug.seed")) saved.compute.seed = config.compute.seed;
    if (!config.given.contains("training.shuffle")) saved.data.shuffle = config.data.shuffle;
    if (!config.loss.balance_loss) saved.loss.balance_loss.reset();
    if (!config.loss.bias_update_rate) saved.loss.bias_update_rate.reset();
    for (Config* each : {&config, &saved}) {
      each->data = data::without_plans_after(each->data, reader.manifest().run.step);
    }
    return rollback_settings(saved) == rollback_settings(config);
  } catch (const checkpoint::Damaged&) {
    return false;
  }
}

std::string unused_name(const Config& config) {
  for (int number = 1;; ++number) {
    std::string name = concat("abandoned-", number);
    if (!fs::exists(fs::symlink_status(io::Path(config.run.dump_folder) / name)) &&
        !fs::exists(checkpoint_folder(config).path() / name)) {
      return name;
    }
  }
}

/// Lets `train`, `samples` and `export` take the abandoned history as a run of its own.
void copy_config(const Config& config, const io::Path& abandoned, int64_t step, const Log& log) {
  const io::Path file = io::Path(config.run.dump_folder) / "config.toml";
  if (!is_resolved_config(file)) return;
  Config theirs = parse_saved_config(read_config_text(file), file.string());
  theirs.run.dump_folder = abandoned;
  theirs.checkpoint.folder = checkpoint::CheckpointKeys().folder;
  theirs.checkpoint.load_step = -1;
  theirs.checkpoint.initial_load_path = checkpoint_folder(config).path_of(step);
  theirs.checkpoint.initial_load_model_only = false;
  theirs.checkpoint.initial_load_in_hf = false;
  write_resolved_config(theirs, log);
}

/// A checkpoint is far too large to copy between file systems. So where `target` is on another one,
/// it becomes a link to the folder `beside`.
void move_checkpoint(io::Storage& storage, const io::Path& entry, const io::Path& target,
                     const io::Path& beside) {
  const auto try_move = [&] {
    try {
      storage.move(entry, target / entry.filename());
      return std::error_code();
    } catch (const fs::filesystem_error& error) {
      return error.code();
    }
  };
  std::error_code error = try_move();
  if (error == std::errc::cross_device_link) {
    io::make_folder(beside);
    fs::remove(target);
    fs::create_directory_symlink(fs::absolute(beside), target);
    error = try_move();
  }
  if (error)
    throw Error("cannot move ", entry.string(), " to ", target.string(), ": ", error.message());
}

/// Each step of this may be repeated, as it is after a kill.
void finish_rollback(const Config& config, checkpoint::Rollback rollback, const Log& log) {
  const checkpoint::CheckpointFolder checkpoints = checkpoint_folder(config);
  const io::Path dump_folder = config.run.dump_folder;
  const io::Path abandoned = dump_folder / rollback.abandoned;
  if (!rollback.abandoned.empty()) {
    io::make_folder(abandoned);
    if (fs::exists(dump_folder / report::kMetricsFile)) {
      report::copy_lines_up_to(INT64_MAX, dump_folder / report::kMetricsFile,
                               abandoned / report::kMetricsFile);
    }
    if (const io::Path file = dump_folder / report::kLaunchesFile; fs::exists(file))
      io::replace_file(abandoned / report::kLaunchesFile, io::read_file(file));
    copy_config(config, abandoned, rollback.step, log);
    for (const io::Path& entry : checkpoints.entries_after(rollback.step)) {
      move_checkpoint(checkpoints.storage(), entry, abandoned / checkpoint::CheckpointKeys().folder,
                      checkpoints.path() / rollback.abandoned);
    }
    io::sync_folder(abandoned);
    io::sync_folder(dump_folder);
    log.info("rolled back to step ", rollback.step, ". What came after it is now in ",
             abandoned.string());
  }
  rollback.is_done = true;
  checkpoints.record(rollback);
}

}  // namespace

std::string rollback_settings(Config config) {
  for (data::Source& source : config.data.sources) source.path.clear();
  // A key that has its default is left out, so that the keys of a later release change nothing.
  std::vector<std::string> settings;
  for (const io::KeyDifference& changed : differences(config, {.registry = config.registry})) {
    if (steers_past_spike(changed.key)) settings.push_back(changed.key + " = " + changed.first);
  }
  return join(settings, "; ");
}

bool rolls_back(const Config& config, const std::vector<int64_t>& steps, const Log& log) {
  const int64_t wanted = config.checkpoint.load_step;
  if (wanted == -1) return false;
  if (!config.checkpoint.enable) {
    throw InputError("checkpoint.load_step is ", wanted, ", which needs checkpoint.enable = true");
  }
  const checkpoint::CheckpointFolder folder = checkpoint_folder(config);
  if (config.checkpoint.load_only && !steps.empty() && steps.front() > wanted) {
    throw InputError("checkpoint.load_step would move the later checkpoints away, which ",
                     "checkpoint.load_only forbids. Give ", folder.path_of(wanted).string(),
                     " as checkpoint.initial_load_path, with another job.dump_folder");
  }
  const auto last = folder.last_rollback();
  if (last && last->step == wanted && !steps.empty() &&
      (are_same_settings(last->settings, rollback_settings(config)) ||
       (steps.front() > wanted && only_plans_ahead(config, steps.front())))) {
    log.info("the rollback to step ", wanted,
             " has happened, so the run goes on from its newest checkpoint. ",
             "To repeat it with the same settings, delete ", folder.rollback_file().string());
    return false;
  }
  if (std::ranges::count(steps, wanted) > 0) return true;
  throw InputError("checkpoint.load_step is ", wanted, ", but ", folder.path().string(),
                   steps.empty() ? " has no checkpoints" : " has only the steps ", join(steps));
}

void settle_rollback(const Config& config, const std::optional<std::string>& settings,
                     const Log& log) {
  if (!config.checkpoint.saves()) return;
  const checkpoint::CheckpointFolder checkpoints = checkpoint_folder(config);
  const std::optional<checkpoint::Rollback> interrupted = checkpoints.pending_rollback();
  if (interrupted) finish_rollback(config, *interrupted, log);
  const int64_t step = config.checkpoint.load_step;
  // A launch without `load_step` ends the rollback, so the next launch with that key asks anew.
  if (step == -1) checkpoints.storage().remove(checkpoints.rollback_file());
  if (!settings) return;

  const bool abandons =
      !checkpoints.entries_after(step).empty() ||
      report::has_lines_after(io::Path(config.run.dump_folder) / report::kMetricsFile, step);
  const checkpoint::Rollback rollback{
      .step = step, .settings = *settings, .abandoned = abandons ? unused_name(config) : ""};
  checkpoints.record(rollback);
  finish_rollback(config, rollback, log);
}

}  // namespace meshtrain::job
