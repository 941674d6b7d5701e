#include "job/dump_folder.h"

#include <fstream>

#include "io/outputs.h"
#include "job/format.h"
#include "job/launch_record.h"
#include "job/parse.h"
#include "job/resumed_config.h"
#include "job/rollback.h"
#include "report/logger.h"
#include "report/tensorboard.h"

namespace meshtrain::job {
namespace {

namespace fs = std::filesystem;

/// This file in the dump folder keeps a run stopped whose data has changed in an unknown way.
constexpr const char* kChangedDataFile = "data-changed.txt";

/// Returns a resolved config that a run has left, as if that run had the dump folder and the
/// storage of `job`. The folder may have been renamed since.
std::optional<Config> config_in(const io::Path& file, const Config& job) {
  if (!is_resolved_config(file)) return std::nullopt;
  try {
    Config theirs = parse_saved_config(read_config_text(file), file.string());
    theirs.run.dump_folder = job.run.dump_folder;
    theirs.checkpoint.storage = job.checkpoint.storage;
    return theirs;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

/// A run's log, its resolved config, its launches and its curves. Number 0 is the current run, and
/// the others are earlier runs.
struct LogFiles {
  LogFiles(const Config& job, int number)
      : metrics(numbered(job, report::kMetricsFile, number)),
        config(numbered(job, "config.toml", number)),
        launches(numbered(job, report::kLaunchesFile, number)),
        events(io::Path(job.run.dump_folder) / job.metrics.save_tb_folder /
               (number == 0 ? "" : concat("earlier-", number))) {}

  static io::Path numbered(const Config& job, io::Path name, int number) {
    if (number > 0) name.replace_extension(concat("earlier-", number, name.extension().string()));
    return job.run.dump_folder / name;
  }

  [[nodiscard]] bool exist() const {
    return fs::exists(metrics) || fs::exists(config) || fs::exists(launches) ||
           !report::event_files_in(events).empty();
  }

  /// Whether the config shows that the log is not that of `job`'s checkpoints.
  [[nodiscard]] bool belong_to_another(const Config& job) const {
    const std::optional<Config> theirs = config_in(config, job);
    if (!theirs) return false;
    const checkpoint::CheckpointFolder folder = checkpoint_folder(*theirs);
    const io::Path ours = checkpoint_folder(job).path();
    const bool is_ours = folder.path() == ours || io::is_same_file(folder.path(), ours);
    return !theirs->checkpoint.enable || (!is_ours && !folder.steps().empty());
  }

  void move_to(const LogFiles& other) const {
    report::move_event_files(events, other.events);
    if (fs::exists(metrics)) fs::rename(metrics, other.metrics);
    if (fs::exists(launches)) fs::rename(launches, other.launches);
    if (is_resolved_config(config)) fs::rename(config, other.config);
  }

  io::Path metrics;
  io::Path config;
  io::Path launches;
  io::Path events;  ///< The folder of the event files.
};

std::optional<Config> last_config_in_dump_folder(const Config& config) {
  return config_in(LogFiles(config, 0).config, config);
}

/// Returns the number that the current files get.
int set_log_aside(const Config& config) {
  int number = 1;
  while (LogFiles(config, number).exist()) ++number;
  LogFiles(config, 0).move_to({config, number});
  return number;
}

void check_began_as_asked(const Config& config, const StartingPoint& start) {
  const io::Path wanted = config.initial_weights();
  const auto began_so = [&](const auto& earlier) {
    return earlier && (earlier->initial_weights() == wanted ||
                       io::is_same_file(earlier->initial_weights(), wanted));
  };
  if (wanted.empty() || began_so(start.saved_config) ||
      began_so(last_config_in_dump_folder(config)))
    return;
  throw InputError(config.run.dump_folder, " holds a run that did not start from ", wanted.string(),
                   ". Choose another job.dump_folder to start from there, or unset ",
                   "checkpoint.initial_load_path and initial_load_in_hf to resume that run");
}

void check_no_note_of_changed_data(const Config& config) {
  const io::Path note = io::Path(config.run.dump_folder) / kChangedDataFile;
  if (!fs::exists(note)) return;
  throw InputError("the run was stopped, because ", io::read_file(note, 1 << 16, "a note"),
                   ". Once the data is as it should be, delete ", note.string());
}

void check_holds_no_other_run(const Config& config) {
  const auto check = [&](const Config& owner) {
    const checkpoint::CheckpointFolder folder = checkpoint_folder(owner);
    if (folder.steps().empty()) return;
    throw InputError(
        config.run.dump_folder, " holds a run with checkpoints in ", folder.path().string(),
        ", which this one would not resume, because ",
        config.checkpoint.enable ? "checkpoint.folder is another" : "checkpoint.enable is false",
        ". Change that key to resume it, or choose another job.dump_folder");
  };
  if (io::Path(config.checkpoint.folder).is_relative()) check(config);
  const auto last = last_config_in_dump_folder(config);
  if (last && last->checkpoint.enable) check(*last);
}

/// Sets the last run's log aside, with its config, for a run that starts a new one.
void start_new_log(const Config& config, const Log& log) {
  const io::Path folder = config.run.dump_folder;
  std::error_code absent;
  if (fs::file_size(folder / report::kMetricsFile, absent) == 0) return;
  if (absent) {
    if (!report::event_files_in(LogFiles(config, 0).events).empty()) set_log_aside(config);
    return;
  }
  log.warn("this run starts afresh. The log of the one before is now ",
           LogFiles(config, set_log_aside(config)).metrics.string());
}

/// If another run has used the folder since the checkpoint, this sets that run's log aside and
/// brings the log of the resumed run back.
void restore_log(const Config& config, const Log& log) {
  const io::Path folder = config.run.dump_folder;
  if (!LogFiles(config, 0).belong_to_another(config)) return;
  const int latest = set_log_aside(config);
  log.warn("another run has used ", folder.string(), " since the checkpoint. Its log is now ",
           LogFiles(config, latest).metrics.string());
  for (int number = latest - 1; number > 0; --number) {
    const LogFiles earlier(config, number);
    if (!fs::exists(earlier.config) || earlier.belong_to_another(config)) continue;
    earlier.move_to({config, 0});
    return;
  }
}

}  // namespace

DumpFolder::DumpFolder(const JobSpec& spec, int rank) : spec_(&spec) {
  if (rank != 0) return;
  const auto claim = [&](io::Storage& storage, const io::Path& folder, const char* key) {
    try {
      if (auto lock = storage.lock(folder)) locks_.push_back(std::move(lock));
    } catch (const io::FolderLock::Busy&) {
      throw InputError("another run is using ", folder.string(), ". Stop it, or choose another ",
                       key);
    }
  };
  claim(*io::local_storage(), path(), "job.dump_folder");
  const checkpoint::CheckpointFolder checkpoints = checkpoint_folder(*spec.resolved);
  if (spec.checkpoints.saves() && !io::is_same_file(checkpoints.path(), path()))
    claim(checkpoints.storage(), checkpoints.path(), "checkpoint.folder");
  if (!spec.checkpoints.enable || checkpoints.steps() == spec.start.saved_steps) return;
  throw InputError("another run has saved in ", checkpoints.path().string(),
                   " since this one began. Start this one again, and it resumes from there");
}

io::Table DumpFolder::open(int64_t step, c10::ScalarType dtype, report::LaunchSite site,
                           const Log& log) {
  using Kind = StartingPoint::Kind;
  const Config& config = *spec_->resolved;
  const StartingPoint& start = spec_->start;
  (start.resumes() ? restore_log : start_new_log)(config, log);
  const bool rolls_back = start.kind == StartingPoint::Kind::kResumeChosen;
  settle_rollback(config, rolls_back ? std::optional(start.rollback_settings) : std::nullopt, log);
  Config as_run = config;
  as_run.checkpoint.load_step = -1;
  if (start.kind == Kind::kContinue) as_run.checkpoint.initial_load_path = start.paths.front();
  if (dtype == c10::kFloat && config.compute.mixed_precision_param != c10::kFloat)
    as_run.compute.cpu_bfloat16 = Switch::kOff;
  // The config of a finished run stays that of the launch that trained it. A later launch that
  // saved nothing may have replaced it, though.
  const bool only_reopens = start.kind == Kind::kResume && step >= config.run.steps;
  if (only_reopens) as_run.run.steps = start.saved_config->run.steps;
  const std::optional<Config> last =
      only_reopens ? last_config_in_dump_folder(config) : std::nullopt;
  if (!last || !trains_alike(*last, as_run)) write_resolved_config(as_run, log);
  const report::Launch launch = launch_record(*spec_, as_run, step, std::move(site));
  check_against_original(*spec_, launch, log);
  launches_.emplace(report::LaunchLog::of_run(path())).append(launch);
  return to_table(as_run);
}

void DumpFolder::close(report::Sink::Ending ending, int64_t step, const Log& log) {
  using Ending = report::Launch::Ending;
  std::optional<report::LaunchLog> launches = std::exchange(launches_, std::nullopt);
  if (!launches) return;
  Ending recorded = Ending::kFailed;
  if (ending == report::Sink::Ending::kFinished) recorded = Ending::kFinished;
  if (ending == report::Sink::Ending::kStopped) recorded = Ending::kStopped;
  try {
    // The file may be another run's by now.
    confirm_locks();
    launches->end(recorded, step);
  } catch (const std::exception& error) {
    if (recorded != Ending::kFailed) log.warn("the launch's end is not recorded: ", error.what());
  }
}

// A resume knows changed data by its fingerprint, which covers only parts of a large source. So the
// note stops the restarts that other launchers and schedulers make.
void DumpFolder::note_changed_data(const std::string& change) const {
  const auto is_verifiable = [](const data::Dataset& source) {
    return source.corpus.fingerprint_covers_all();
  };
  if (!spec_->checkpoints.saves() || std::ranges::all_of(spec_->data.sources, is_verifiable))
    return;
  std::ofstream(path() / kChangedDataFile) << change;
}

void DumpFolder::confirm_locks() const { std::ranges::for_each(locks_, &io::FolderLock::confirm); }

void DumpFolder::release_locks() { std::ranges::for_each(locks_, &io::FolderLock::release); }

void check_dump_folder(const Config& config, const StartingPoint& start) {
  if (start.resumes()) {
    check_began_as_asked(config, start);
    check_no_note_of_changed_data(config);
  } else {
    check_holds_no_other_run(config);
  }
}

}  // namespace meshtrain::job
