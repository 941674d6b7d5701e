#include "trainer/train.h"

#include <atomic>
#include <csignal>
#include <iostream>

#include "apps/train/commands.h"
#include "parallel/comm/gloo.h"
#include "parallel/comm/launcher.h"

namespace meshtrain::app {
namespace {

/// Returns a function that gives the stop signal that has come, or 0. A process has one set of
/// handlers, so this is the one place with static variables.
std::function<int()> watch_for_stop(bool second_interrupt_kills) {
  static std::atomic<int> received = 0;
  static parallel::InterruptCounter interrupts;
  struct sigaction action{};
  action.sa_handler = [](int number) { received = number; };
  action.sa_flags = SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
  sigaction(SIGUSR1, &action, nullptr);
  if (second_interrupt_kills) {
    action.sa_handler = [](int number) {
      received = number;
      if (interrupts.is_second()) std::_Exit(128 + number);
    };
  }
  sigaction(SIGINT, &action, nullptr);
  return [] { return received.load(); };
}

trainer::Job load_job(const TrainOptions& options, trainer::RankCount ranks, const Log& log) {
  return trainer::prepare_job(trainer::load_config(options.config, options.overrides, log), ranks,
                              log);
}

int launch(const TrainOptions& options, int count) {
  const trainer::RankCount ranks{.total = count, .on_this_machine = count};
  try {
    load_job(options, ranks, {});  // silent, because rank 0 is about to give the same warnings
  } catch (const checkpoint::Damaged&) {
    load_job(options, ranks, Log::console(true));  // the warnings name the other damaged files
  }
  const parallel::Outcome outcome = parallel::launch_ranks(count, options.command_line);
  if (!outcome.error.empty()) std::cerr << concat("error: ", outcome.error, "\n");
  return outcome.status;
}

/// An unwound rank may have operations in flight, which closing its groups would wait for.
[[noreturn]] void exit_now(int status) {
  std::cout.flush();
  std::_Exit(status);
}

int run_rank(const TrainOptions& options, const parallel::LaunchEnvironment& launch) {
  const bool alone = launch.world_size == 1;
  parallel::World world;
  std::optional<trainer::Job> loaded;  // out here, since a background save may outlive an error
  try {
    const trainer::Job& job = loaded.emplace(
        load_job(options, {.total = launch.world_size, .on_this_machine = launch.local_world_size},
                 launch.rank == 0 ? Log::console(false) : Log()));
    // Where there is a launcher, counting them is its job.
    const std::function<int()> stop_signal = watch_for_stop(/*second_interrupt_kills=*/alone);
    if (!alone) {
      const parallel::Timeouts timeouts{
          .connect = std::chrono::seconds(job.config.comm.init_timeout_seconds),
          .operation = std::chrono::seconds(job.config.comm.train_timeout_seconds)};
      world = {launch.rank, launch.world_size, parallel::gloo_connector(launch, timeouts)};
    }
    const Log log =
        launch.rank == 0 ? Log::console(!job.config.metrics.disable_color_printing) : Log();
    const int signal = trainer::train(job, world, launch.local_world_size, stop_signal, log);
    return signal == 0 ? 0 : 128 + signal;
  } catch (const std::exception& error) {
    exit_now(report(error, alone ? "" : concat("rank ", launch.rank, ": ")));
  }
}

}  // namespace

int run_train(const TrainOptions& options) {
  // A limit on file size then fails the write, which is reported, and does not kill the process.
  std::signal(SIGXFSZ, SIG_IGN);
  // Ctrl-C also ends a `tee` that reads the log, and the run must live on to save.
  std::signal(SIGPIPE, SIG_IGN);
  const auto launched = parallel::LaunchEnvironment::read();
  if (!launched) {
    return options.nproc.value_or(1) > 1 ? launch(options, options.nproc.value_or(1))
                                         : run_rank(options, {});
  }
  if (options.nproc && *options.nproc != launched->local_world_size) {
    throw InputError("--nproc is ", *options.nproc,
                     ", but RANK and WORLD_SIZE say that a launcher has "
                     "started ",
                     launched->local_world_size, " ranks here. Drop --nproc, or unset them");
  }
  return run_rank(options, *launched);
}

}  // namespace meshtrain::app
