#include "job/launch_record.h"

#include <algorithm>
#include <set>

#include "io/hash.h"
#include "job/format.h"
#include "job/secrets.h"
#include "report/sink.h"

namespace meshtrain::job {
namespace {

std::vector<report::HashedData> hashes_of_datasets(const std::vector<data::Dataset>& datasets) {
  std::vector<report::HashedData> all;
  all.reserve(datasets.size());
  for (const data::Dataset& dataset : datasets) {
    all.push_back({.name = dataset.name,
                   .path = dataset.absolute_path,
                   .size = dataset.corpus.tokens(),
                   .hash = io::to_hex(dataset.corpus.fingerprint()),
                   .weight = dataset.weight});
  }
  return all;
}

uint64_t hash_of_safetensors_in(const io::Path& folder) {
  constexpr int64_t kSpanBytes = int64_t{1} << 16;
  constexpr int64_t kMostSpans = 256;
  uint64_t sum = 0;
  for (const io::Path& path : std::set<io::Path>(std::filesystem::directory_iterator(folder), {})) {
    if (!io::has_extension(path, {".safetensors"}) || !std::filesystem::is_regular_file(path))
      continue;
    const io::File file = io::File::open(path);
    const int64_t stride = std::max(kSpanBytes, file.size() / kMostSpans);
    sum = io::hash(concat(file.size(), " ", io::hash_of_spans(file, kSpanBytes, stride)), sum);
  }
  return sum;
}

report::LaunchStart::Kind recorded_kind(StartingPoint::Kind kind) {
  using Recorded = report::LaunchStart::Kind;
  switch (kind) {
    case StartingPoint::Kind::kSeed:
      return Recorded::kSeed;
    case StartingPoint::Kind::kResume:
      return Recorded::kResume;
    case StartingPoint::Kind::kResumeChosen:
      return Recorded::kRollback;
    case StartingPoint::Kind::kContinue:
      return Recorded::kContinue;
    case StartingPoint::Kind::kWeights:
      return Recorded::kWeights;
    case StartingPoint::Kind::kHuggingFace:
      return Recorded::kHuggingFace;
  }
  throw Error("a starting point is of an unknown kind");
}

report::LaunchStart recorded_start(const JobSpec& spec, int64_t step) {
  const StartingPoint& start = spec.start;
  report::LaunchStart recorded{.kind = recorded_kind(start.kind), .hash = hash_of_weights(start)};
  if (start.paths.empty()) return recorded;
  // Damage may have led a resume past the first of its paths.
  recorded.path =
      std::filesystem::absolute(start.resumes() ? checkpoint_folder(*spec.resolved).path_of(step)
                                                : start.paths.front())
          .lexically_normal();
  return recorded;
}

}  // namespace

report::Launch launch_record(const JobSpec& spec, const Config& as_run, int64_t step,
                             report::LaunchSite site) {
  site.command = without_secrets(site.command);
  report::Launch launch{.timestamp = report::seconds_since_1970(),
                        .from_step = step,
                        .site = std::move(site),
                        .start = recorded_start(spec, step),
                        .data = hashes_of(spec.data),
                        .config = to_toml(without_secrets(as_run))};
  if (spec.start.resumes())
    launch.earlier_config = to_toml(without_secrets(*spec.start.saved_config));
  if (spec.repeats)
    launch.repeats = {.run = spec.repeats->run, .timestamp = spec.repeats->launch.timestamp};
  return launch;
}

void check_against_original(const JobSpec& spec, const report::Launch& launch, const Log& log) {
  if (!spec.repeats) return;
  const report::Launch& original = spec.repeats->launch;
  if (launch.from_step < original.from_step) {
    throw InputError("this part of the repeat goes on from step ", original.from_step,
                     ", but the checkpoints after step ", launch.from_step, " in ",
                     checkpoint_folder(*spec.resolved).path().string(),
                     " are damaged. Delete them, and start the repeat again");
  }
  if (launch.site.build.describe() != original.site.build.describe()) {
    log.warn("the build differs, so the bits may too: this is ", launch.site.build.describe(),
             ", and the original was ", original.site.build.describe());
  }
  if (launch.site.threads != original.site.threads && !spec.step.compute.bitwise &&
      launch.site.build.gpu.empty()) {
    log.warn("a rank has ", counted(launch.site.threads, "thread"), ", and the original's had ",
             original.site.threads, ", so the bits may differ. OMP_NUM_THREADS sets the number");
  }
}

report::LaunchData hashes_of(const data::DataSpec& data) {
  report::LaunchData hashes{.training = hashes_of_datasets(data.sources),
                            .validation = hashes_of_datasets(data.validation)};
  for (const data::Task& task : data.tasks) {
    hashes.tasks.push_back({.name = task.name,
                            .path = std::filesystem::absolute(task.files.at(0)),
                            .size = std::ssize(task.questions),
                            .hash = io::to_hex(io::hash(task.fingerprint()))});
  }
  return hashes;
}

std::string hash_of_weights(const StartingPoint& start) {
  if (start.paths.empty() || start.resumes()) return "";
  if (start.kind == StartingPoint::Kind::kHuggingFace)
    return io::to_hex(hash_of_safetensors_in(start.paths.front()));
  // The hash of a shard's frame covers those of all its blocks.
  const checkpoint::Reader reader(start.paths.front(), start.storage);
  uint64_t sum = 0;
  for (const auto& [name, file] : reader.manifest().files)
    sum = io::hash(concat(name, " ", file.frame_hash), sum);
  return io::to_hex(sum);
}

}  // namespace meshtrain::job
