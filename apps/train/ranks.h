#pragma once

#include <functional>

#include "apps/train/commands.h"
#include "parallel/launch/crew.h"
#include "trainer/train.h"

namespace meshtrain::app {

/// How many ranks a run has.
struct RankCount {
  int total = 1;
  int on_this_machine = 1;
};

/// What a rank needs to take its device and to meet the others.
struct RankKeys {
  job::ComputeKeys compute;  ///< Its device is resolved.
  job::CommKeys comm;
};

/// A command that runs on every rank of a run.
struct RankCommand {
  /// Our launcher calls this before it starts any rank.
  std::function<void(RankCount)> before_launch;
  /// Each rank calls this before the ranks meet.
  std::function<RankKeys(const parallel::LaunchEnvironment&)> prepare;
  /// Returns the exit status. After an exception the process exits without unwinding further.
  std::function<int(parallel::World&, trainer::Process)> run;
  /// If this is set, it gets the lines of restarts and of the failure that ends the run, in one
  /// process of each launcher.
  std::function<void(const std::string&)> note_failure;
  /// If this is set, our launcher calls it for the steps that have a checkpoint.
  std::function<std::vector<int64_t>()> saved_steps;
};

/// Starts the ranks that the options ask for, or, if a launcher has started this process or none
/// is wanted, runs as one.
int run_on_ranks(const LaunchOptions& options, const RankCommand& command);

/// Returns this process's place in a crew. It starts the ranks that `run_on_ranks` would start, or
/// the one that it would be.
parallel::CrewMember crew_member_for(const LaunchOptions& options);

}  // namespace meshtrain::app
