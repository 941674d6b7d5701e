#include "job/repeat.h"

#include <algorithm>

#include "io/outputs.h"
#include "job/data_options.h"
#include "job/format.h"
#include "job/launch_record.h"
#include "report/compare/comparison.h"
#include "report/file_sinks.h"
#include "report/logger.h"

namespace meshtrain::job {
namespace {

namespace fs = std::filesystem;

bool lies_in(const io::Path& path, const io::Path& folder) {
  const io::Path relative =
      fs::weakly_canonical(fs::absolute(path)).lexically_relative(fs::weakly_canonical(folder));
  return !relative.empty() && *relative.begin() != "..";
}

/// Whether the key names a folder that a run writes to, from its dump folder.
bool names_output_folder(const std::string& key) {
  return key.ends_with("folder") && key != "job.dump_folder";
}

/// A tracking server gets the user's credentials, so only the user's own command may name one.
bool names_output(const std::string& key) {
  return names_output_folder(key) || key == "metrics.mlflow_uri";
}

void check_may_override(const std::string& key) {
  const bool moves_steps = key == "checkpoint.load_step" || key == "checkpoint.load_only";
  if (!moves_steps && (!report::changes_training(key) || report::names_hashed_input(key))) return;
  throw InputError("--", key, " would make the repeat another run. To train with a change, give ",
                   "the run's config.toml in place of --repeat");
}

[[noreturn]] void refuse_unrecorded_steps(const io::Path& run, int64_t from_step) {
  throw InputError((run / report::kLaunchesFile).string(), " does not say how step ", from_step + 1,
                   " was trained, so the run cannot be repeated. An earlier release may have ",
                   "trained it. If the config never changed, train from ",
                   (run / "config.toml").string(), " with another job.dump_folder");
}

/// Returns the steps of the run's checkpoints, newest first. The run may have moved since `launch`.
std::vector<int64_t> steps_saved_by(const report::Launch& launch, const io::Path& run) {
  Config config = parse_saved_config(launch.config, (run / report::kLaunchesFile).string());
  config.run.dump_folder = run;
  return config.checkpoint.saves() ? checkpoint_folder(config).steps() : std::vector<int64_t>();
}

std::vector<report::LaunchSpan> spans_to_repeat(const report::LaunchLog& log, const io::Path& run) {
  std::vector<report::LaunchSpan> spans = log.spans();
  if (spans.empty()) refuse_unrecorded_steps(run, 0);
  for (const report::LaunchSpan& span : spans) {
    if (span.launch == nullptr) refuse_unrecorded_steps(run, span.from_step);
  }
  return spans;
}

bool have_same_contents(const report::LaunchData& first, const report::LaunchData& second) {
  using report::contents_of;
  return contents_of(first.training) == contents_of(second.training) &&
         contents_of(first.validation) == contents_of(second.validation) &&
         contents_of(first.tasks) == contents_of(second.tasks);
}

}  // namespace

Repeat::Repeat(const io::Path& run, std::vector<Override> overrides, const Registry& registry)
    : run_(fs::absolute(run).lexically_normal()), overrides_(std::move(overrides)) {
  if (!fs::is_directory(run_))
    throw InputError("--repeat is ", run, ", which is not a dump folder");
  if (!this->overrides("job.dump_folder"))
    throw InputError("--repeat needs --job.dump_folder, the folder for the new run");
  report::LaunchLog log = report::LaunchLog::of_run(run_);
  if (report::Launch* open = log.open_launch()) {
    // A launch that was killed may have saved steps after the last that it logged.
    const std::vector<int64_t> saved = steps_saved_by(*open, run_);
    if (!saved.empty()) open->last_step = std::max(open->last_step, saved.front());
  }
  for (const report::LaunchSpan& span : spans_to_repeat(log, run_)) add_part(span, registry);
  for (const Override& given : overrides_) check_may_override(given.key);
  const int64_t last_step = parts_.back().launch.last_step;
  if (log.open_launch() == nullptr &&
      report::has_lines_after(run_ / report::kMetricsFile, last_step))
    refuse_unrecorded_steps(run_, last_step);
  if (parts_.size() > 1 && !parts_.front().config.checkpoint.enable)
    throw InputError("checkpoint.enable must be true, since each launch resumes the one before");
  for (const Part& part : parts_) check_outputs(part.config);
  check_resumes_this_repeat();
}

size_t Repeat::next_part() const {
  const Config& first = parts_.front().config;
  const std::vector<int64_t> saved = checkpoint_folder(first).steps();
  size_t part = 0;
  while (!saved.empty() && part + 1 < parts_.size() && parts_[part].launch.last_step <= saved[0])
    ++part;
  return part;
}

int Repeat::ranks_of(size_t part, std::optional<int> at_hand) const {
  const report::LaunchSite& site = parts_.at(part).launch.site;
  const auto recorded = static_cast<int>(site.ranks);
  if (at_hand) return overrides_a_degree() ? *at_hand : std::min(recorded, *at_hand);
  if (site.hosts.size() > 1) {
    throw InputError(run_.string(), " ran on ", counted(site.ranks, "rank"), " of ",
                     counted(std::ssize(site.hosts), "machine"),
                     ". Start the repeat with a launcher, or give --nproc");
  }
  if (!overrides_a_degree()) return recorded;
  Config config = parts_[part].config;
  reset_keys(config, [](const std::string& key) { return key.ends_with("_degree"); });
  const int fewest = fewest_ranks(config.mesh);
  return config.mesh.data_parallel_shard_degree == -1 && recorded % fewest == 0 ? recorded : fewest;
}

JobSpec Repeat::resolve(size_t part, int ranks, const Log& log,
                        const MemoryCheck& check_memory) const {
  const auto& [launch, config] = parts_.at(part);
  if (part != next_part()) {
    throw InputError("part ", part + 1, " of the repeat is due, but the checkpoints in ",
                     checkpoint_folder(config).path().string(), " lead to part ", next_part() + 1);
  }
  log.info("repeating ", run_.string(), ", part ", part + 1, " of ", parts_.size(), ": from step ",
           launch.from_step, " to ", launch.last_step);
  JobSpec spec = resolve_job(config_on(parts_[part], ranks), ranks, log, check_memory);
  if (!keeps_mesh(parts_[part], ranks) && !config.compute.bitwise)
    log.warn("the mesh is not the original's, so the repeat will differ from it by rounding");
  check_data(parts_[part], spec.data);
  if (!spec.start.resumes() && hash_of_weights(spec.start) != launch.start.hash) {
    throw InputError(config.initial_weights().string(), " does not hold the weights that ",
                     run_.string(), " started from. Give those as --checkpoint.initial_load_path");
  }
  spec.repeats = {.run = run_, .launch = launch};
  return spec;
}

void Repeat::check_later_parts(size_t part, const JobSpec& spec, std::optional<int> at_hand) const {
  // A run keeps its tokenizer and its vocabulary through all launches.
  const data::LoadedTokenizer tokenizer({.files = spec.data.tokenizer, .origin = "the tokenizer"},
                                        {});
  const RunState& state = spec.start.state;
  for (size_t later = part + 1; later < parts_.size(); ++later) {
    const int ranks = ranks_of(later, at_hand);
    const Config config = config_on(parts_[later], ranks);
    std::ignore =
        resolve_step(config, spec.step.model).on_mesh(config.mesh, batch_sizes_of(config), ranks);
    const data::DataFiles files = data::find_data(
        config.data, config.validation, search_options(config), state.data.order, state.step, {});
    const data::OpenOptions options = open_options(config, spec.step.model.sizes.vocab_size);
    check_data(parts_[later], data::open_data(config.data, config.validation, config.compute.seed,
                                              files, {tokenizer, config.data, options, {}}, {}));
  }
}

bool Repeat::overrides(const std::string& key) const {
  return std::ranges::count(overrides_, key, &Override::key) > 0;
}

bool Repeat::overrides_a_degree() const {
  return std::ranges::any_of(overrides_,
                             [](const Override& given) { return given.key.ends_with("_degree"); });
}

void Repeat::reset_keys(Config& config, bool (*matches)(const std::string&)) const {
  Config defaults{.registry = config.registry};
  io::Keys keys = io::Keys::of(config);
  for (const io::Key& key : io::Keys::of(defaults)) {
    if (matches(key.name) && !overrides(key.name)) keys.find(key.name)->set(key.get(), "a default");
  }
}

/// The recorded paths start at the launch's directory, and those of the command line at ours. If
/// that directory is gone, the run has been moved, and ours is the best guess.
void Repeat::resolve_paths(Config& config, const io::Path& directory) const {
  if (!fs::is_directory(directory) || io::is_same_file(directory, ".")) return;
  for (io::Key& key : io::Keys::of(config)) {
    const io::Value value = key.get();
    const auto* path = value.get_if<std::string>();
    const bool is_path = key.name.ends_with("_path") || key.name == "training.token_cache";
    if (is_path && path != nullptr && !path->empty() && !overrides(key.name))
      key.set((directory / *path).string(), "the recorded config");
  }
  for (const auto& [key, sources] : {std::pair("training.sources", &config.data.sources),
                                     {"validation.sets", &config.validation.sets},
                                     {"validation.tasks", &config.validation.tasks}}) {
    if (overrides(key)) continue;
    for (data::Source& source : *sources) {
      if (io::Path(source.path).is_absolute()) continue;
      // Stages and metrics know a source by its name, which by default is its path.
      source.name = data::name_of(source);
      source.path = directory / source.path;
    }
  }
}

Config Repeat::config_for(const report::Launch& launch, const Registry& registry) const {
  Config config =
      parse_config(launch.config, "a config in " + (run_ / report::kLaunchesFile).string(),
                   overrides_, {}, registry);
  reset_keys(config, names_output);
  resolve_paths(config, launch.site.directory);
  if (!config.data.token_cache.empty() && lies_in(config.data.token_cache, run_))
    reset_keys(config, [](const std::string& key) { return key == "training.token_cache"; });
  // A dump folder stands for its newest checkpoint, which may be another one by now.
  std::string& initial = config.checkpoint.initial_load_path;
  if (initial.empty() || overrides("checkpoint.initial_load_path")) return config;
  if (!parts_.empty()) {
    initial = parts_.front().config.checkpoint.initial_load_path;
  } else if (!io::is_same_file(initial, launch.start.path) && fs::exists(launch.start.path)) {
    initial = launch.start.path;
  }
  return config;
}

bool Repeat::keeps_mesh(const Part& part, int ranks) const {
  return ranks == part.launch.site.ranks && !overrides_a_degree();
}

Config Repeat::config_on(const Part& part, int ranks) const {
  Config config = part.config;
  if (keeps_mesh(part, ranks)) return config;
  // The keys of one mesh need not suit another, so the new one starts from their defaults.
  reset_keys(config, [](const std::string& key) { return io::section_of(key) == "parallelism"; });
  if (!overrides("training.local_batch_size"))
    config.mesh = fit_batch(config.mesh, batch_sizes_of(config), Layout::of(config.mesh, ranks));
  return config;
}

void Repeat::add_part(const report::LaunchSpan& span, const Registry& registry) {
  Part part{.launch = *span.launch, .config = config_for(*span.launch, registry)};
  part.launch.last_step = span.last_step;
  // A resume changes no bit, so a run that was only preempted takes one launch.
  const auto is_unchanged_since = [&](const Part& before) {
    const report::LaunchSite& site = part.launch.site;
    return differences(before.config, part.config).empty() &&
           before.launch.site.ranks == site.ranks && before.launch.site.threads == site.threads &&
           before.launch.site.build == site.build &&
           have_same_contents(before.launch.data, part.launch.data);
  };
  if (!parts_.empty() && is_unchanged_since(parts_.back())) {
    parts_.back().launch.last_step = span.last_step;
  } else {
    parts_.push_back(std::move(part));
  }
}

void Repeat::check_outputs(const Config& config) const {
  const io::Path folder = config.run.dump_folder;
  const auto check = [&](const std::string& key, const io::Path& path) {
    if (path.empty() || !lies_in(path, run_)) return;
    throw InputError(key, " leads to ", path.string(), ", which lies in the run that is repeated. ",
                     "Choose a folder outside of ", run_.string());
  };
  check("job.dump_folder", folder);
  check("training.token_cache", config.data.token_cache);
  for (const auto& [key, value] : to_table(config)) {
    const auto* path = value.get_if<std::string>();
    if (names_output_folder(key) && path != nullptr) check(key, folder / *path);
  }
}

void Repeat::check_resumes_this_repeat() const {
  const Config& config = parts_.front().config;
  const checkpoint::CheckpointFolder checkpoints = checkpoint_folder(config);
  const io::Path metrics = io::Path(config.run.dump_folder) / report::kMetricsFile;
  const bool has_checkpoints = !checkpoints.steps().empty();
  if (!has_checkpoints && !report::has_lines_after(metrics, -1)) return;
  const auto repeats_a_part = [&](const report::LaunchSpan& span) {
    return span.launch != nullptr && span.launch->repeats &&
           std::ranges::any_of(parts_, [&](const Part& part) {
             return part.launch.timestamp == span.launch->repeats->timestamp &&
                    span.last_step <= part.launch.last_step;
           });
  };
  const report::LaunchLog log = report::LaunchLog::of_run(config.run.dump_folder);
  const std::vector<report::LaunchSpan> spans = log.spans();
  if (!spans.empty() && std::ranges::all_of(spans, repeats_a_part)) return;
  throw InputError(has_checkpoints ? checkpoints.path().string() : config.run.dump_folder,
                   " holds a run that is not a repeat of ", run_.string(),
                   ". Choose another job.dump_folder");
}

void Repeat::check_data(const Part& part, const data::DataSpec& data) const {
  using Hashes = std::vector<report::HashedData>;
  const auto check = [&](const Hashes& then, const Hashes& now, const char* what, const char* unit,
                         const char* advice) {
    if (report::contents_of(then) == report::contents_of(now)) return;
    std::vector<std::string> paths(now.size());
    std::ranges::transform(now, paths.begin(), &report::HashedData::path);
    throw InputError("the ", what, " in ", join(paths), " has changed: from step ",
                     part.launch.from_step + 1, " on, ", run_.string(), " had ",
                     report::contents_of(then, unit), ", and now there are ",
                     report::contents_of(now, unit), ". Put the old data back, or ", advice);
  };
  const report::LaunchData& then = part.launch.data;
  const report::LaunchData now = hashes_of(data);
  check(then.training, now.training, "training data", "token",
        "give its place as --training.dataset_path or --training.sources");
  // Validation changes no weight, so the user may turn it on or off.
  constexpr const char* kWithout = "give --validation.enable=false";
  if (!then.validation.empty() && !now.validation.empty())
    check(then.validation, now.validation, "validation data", "token", kWithout);
  if (!then.tasks.empty() && !now.tasks.empty())
    check(then.tasks, now.tasks, "task data", "question", kWithout);
}

}  // namespace meshtrain::job
