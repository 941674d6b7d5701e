#pragma once

#include <functional>
#include <string>

#include "apps/train/ranks.h"
#include "job/resolve.h"

// What training from a config and repeating a run have in common.
namespace meshtrain::app {

/// Resolves a job for that many ranks.
using JobLoader = std::function<job::JobSpec(int ranks, const Log&, const job::MemoryCheck&)>;

/// Resolves the job, and refuses it if it cannot fit this machine.
job::JobSpec load_job(const JobLoader& load, RankCount ranks, const Log& log);
/// Starts the job's ranks, or runs as one of them, and returns the exit status.
int run_job(const LaunchOptions& options, const JobLoader& load);
/// Adds a line to a run's log, for a process that has no `Log` on that file.
void note_in_log(const io::Path& dump_folder, const std::string& line);

}  // namespace meshtrain::app
