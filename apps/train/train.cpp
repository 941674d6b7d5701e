#include "apps/train/train.h"

#include <csignal>
#include <fstream>

#include "apps/train/stop_signal.h"
#include "diagnostics/stamp.h"
#include "job/dump_folder.h"
#include "planner/memory_check.h"
#include "planner/printer.h"
#include "trainer/train.h"

namespace meshtrain::app {
namespace {

/// Returns the resolved config.
job::Config check_before_launch(const LaunchOptions& options, const JobLoader& load,
                                RankCount ranks) {
  try {
    // This call is silent, because rank 0 is about to give the same warnings.
    job::Config config = *load_job(load, ranks, {}).resolved;
    if (options.max_restarts > 0 && !config.checkpoint.enable) {
      Log::console(false).warn("checkpoint.enable is false, so each restart begins the run anew");
    }
    return config;
  } catch (const checkpoint::Damaged&) {
    // The warnings name the other damaged files.
    return *load_job(load, ranks, Log::console(true)).resolved;
  }
}

}  // namespace

job::JobSpec load_job(const JobLoader& load, RankCount ranks, const Log& log) {
  return load(ranks.total, log, [&](const job::StepSpec& step, int64_t validation_samples) {
    planner::check_memory(step, validation_samples, ranks.on_this_machine);
  });
}

void note_in_log(const io::Path& dump_folder, const std::string& line) {
  std::ofstream(dump_folder / job::kLogFile, std::ios::app) << stamped_line(line);
}

int run_job(const LaunchOptions& options, const JobLoader& load) {
  // Ctrl-C also ends a `tee` that reads the log, and the run must live on to save.
  std::signal(SIGPIPE, SIG_IGN);
  // The spec lives out here, since a background save may outlive an error.
  std::unique_ptr<const job::JobSpec> spec;
  Log log;
  io::Path dump_folder;
  io::Path checkpoints;
  const auto before_launch = [&](RankCount ranks) {
    const job::Config config = check_before_launch(options, load, ranks);
    dump_folder = config.run.dump_folder;
    checkpoints = job::checkpoint_folder(config).path();
  };
  const auto saved_steps = [&] { return checkpoint::CheckpointFolder(checkpoints).steps(); };
  const auto note_failure = [&](const std::string& line) {
    if (!dump_folder.empty()) note_in_log(dump_folder, line);
  };
  const auto prepare = [&](const parallel::LaunchEnvironment& launch) {
    if (launch.rank == 0) log = Log::console(false);
    spec = std::make_unique<const job::JobSpec>(load_job(
        load, {.total = launch.world_size, .on_this_machine = launch.local_world_size}, log));
    log.allow_color(!spec->metrics.disable_color_printing);
    dump_folder = spec->run.dump_folder;
    return RankKeys{.compute = spec->step.compute, .comm = spec->comm};
  };
  const auto run = [&](parallel::World& world, trainer::Process process) {
    // Until the ranks have met there is nothing to save, so a signal ends the wait at once.
    // Where there is a launcher, counting interrupts is its job.
    process.stop_signal = watch_for_stop(/*second_interrupt_kills=*/world.size() == 1 &&
                                         !parallel::has_own_launcher());
    process.commit = source_commit();
    process.command_line = options.command_line;
    if (process.device.is_cuda()) {
      process.check_memory_left = [&] {
        planner::check_gpu_memory_left(spec->step, world.rank(), process.device.index());
      };
    }
    if (world.rank() == 0)
      process.stage_lines = planner::stage_lines(spec->step, process.ranks_on_this_machine);
    const int signal = trainer::train(*spec, world, process, log);
    return signal == 0 ? 0 : 128 + signal;
  };
  return run_on_ranks(options, {.before_launch = before_launch,
                                .prepare = prepare,
                                .run = run,
                                .note_failure = note_failure,
                                .saved_steps = saved_steps});
}

int run_train(const TrainOptions& options) {
  if (!options.repeat.empty()) return run_repeat(options);
  if (options.config.empty())
    throw InputError("a config is required, or --repeat and a run. See `meshtrain train --help`");
  return run_job(options, [&](int ranks, const Log& log, const job::MemoryCheck& check_memory) {
    return job::resolve_job(
        job::load_config(options.config, options.overrides, log, options.registry), ranks, log,
        check_memory);
  });
}

}  // namespace meshtrain::app
