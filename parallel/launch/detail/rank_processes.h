#pragma once

#include <sys/types.h>

#include <chrono>
#include <csignal>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "parallel/launch/outcome.h"

namespace meshtrain::parallel {

/// The ranks of a run that one process starts, and how they find the others.
struct RankShare {
  int first_rank = 0;
  int count = 1;
  int world_size = 1;
  int first_local_rank = 0;
  int local_world_size = 1;
  std::string master_address;
  int master_port = 0;
  int restart = 0;
  std::string store_prefix;  ///< Keeps the run's keys apart from those of others in its store.
  /// The ancestor of all the run's ranks on this machine, if that is not this process.
  std::optional<pid_t> launcher;
  bool stays_on_loopback = false;
  bool prints_to_standard_error = false;
};

/// How ranks have ended, and how directly that names the cause.
struct RanksEnd {
  Outcome outcome;
  Blame blame = Blame::kOwn;
};

/// Running ranks, as children with torchrun's variables in their environment. They are killed when
/// this goes out of scope, and die with this process.
class RankProcesses {
 public:
  /// The children start with the signals of `mask` blocked.
  RankProcesses(const RankShare& share, const std::vector<std::string>& arguments,
                const sigset_t& mask);
  RankProcesses(const RankProcesses&) = delete;
  RankProcesses& operator=(const RankProcesses&) = delete;
  ~RankProcesses();

  /// Reaps the ranks that have exited. It returns their end once all have, or once the failure that
  /// caused the others is known.
  std::optional<RanksEnd> poll();
  void signal(int number) const;
  /// Tells of a failure on another process's rank. These ranks get a moment to report their own.
  void expect_failure();
  /// Returns the processor time of the ranks that still run.
  [[nodiscard]] std::chrono::nanoseconds processor_time() const;

 private:
  class Child;

  std::vector<std::unique_ptr<Child>> children_;
  size_t running_ = 0;
  RanksEnd end_;
  std::chrono::steady_clock::time_point deadline_ = std::chrono::steady_clock::time_point::max();
};

}  // namespace meshtrain::parallel
