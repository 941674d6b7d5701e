#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "diagnostics/stopwatch.h"
#include "parallel/launch/launch_environment.h"
#include "parallel/launch/outcome.h"

namespace meshtrain::parallel {

/// This machine among those of a run. All start the same number of ranks.
struct Machines {
  int count = 1;
  int index = 0;
  std::string master_address = "127.0.0.1";  ///< of the first, whose launcher hosts the store
  int master_port = 0;                       ///< any free one, which will do for one machine
};

/// The restart policy. Ranks restart after a failure, but not after invalid input or a stop
/// request.
struct Restarts {
  int most = 0;  ///< in a row, without a recovery
  std::function<void(const Outcome& failure, int number, std::chrono::seconds pause)> announce;
  /// Optional. The steps of the run's checkpoints, by which a recovery is known.
  std::function<std::vector<int64_t>()> saved_steps;
};

/// Runs this program `count` times with `arguments`, as children that have torchrun's variables in
/// their environment and that die with this process. The `stop_signals` are passed on.
/// Once one rank fails the rest are killed, and the outcome is the failure that caused the others.
Outcome launch_ranks(int count, const std::vector<std::string>& arguments, Machines machines = {},
                     const Restarts& restarts = {});

/// Tells a second Ctrl-C from the first one arriving twice, as it does through a wrapper.
class InterruptCounter {
 public:
  /// Call it for each SIGINT. It is safe in a signal handler.
  bool is_second();

 private:
  double first_seconds_ = -1;
  Stopwatch clock_;
};

/// For a rank: hands its error to `launch_ranks`. False if another launcher started it.
bool report_to_launcher(const std::string& error, Blame blame);

}  // namespace meshtrain::parallel
