#include "trainer/state/dump_folder.h"

#include "trainer/report/metrics.h"

namespace meshtrain::trainer {

io::File claim_dump_folder(const Config& config, const StartingPoint& start) {
  io::make_folder(config.job.dump_folder);
  io::File lock = io::File::update(io::Path(config.job.dump_folder) / ".lock");
  constexpr double kTimeForAKilledRunToGo = 5;
  if (!lock.lock(kTimeForAKilledRunToGo)) {
    throw InputError("another run is using ", config.job.dump_folder,
                     ". Stop it, or choose another job.dump_folder");
  }
  if (config.checkpoint.enable && checkpoint_folder(config).steps() != start.own_steps) {
    throw InputError("another run has saved in ", config.job.dump_folder,
                     " since this one began. Start this one again, and it resumes from there");
  }
  return lock;
}

void spare_earlier_metrics(const Config& config, const Log& log) {
  const io::Path folder = config.job.dump_folder;
  if (!checkpoint_folder(config).steps().empty()) {
    log.warn(folder.string(), " has checkpoints, but this run does not resume, because ",
             "checkpoint.enable is false");
  }
  std::error_code absent;
  if (std::filesystem::file_size(folder / kMetricsFile, absent) == 0 || absent) return;
  io::Path kept;
  for (int number = 1; kept.empty() || std::filesystem::exists(kept); ++number) {
    kept = folder / concat("metrics.earlier-", number, ".jsonl");
  }
  std::filesystem::rename(folder / kMetricsFile, kept);
  log.warn("this run starts afresh. The log of the one before is now ", kept.string());
}

}  // namespace meshtrain::trainer
