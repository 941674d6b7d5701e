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

struct PlaceInCrew {
  parallel::CrewMember member;
  /// No flag and no launcher gives a number of ranks, so this machine starts what each run needs.
  bool takes_any_number = false;
};

/// A command that starts the ranks of several runs in turn.
struct CrewCommand {
  job::CommKeys comm;
  std::vector<std::string> rank_command;
  parallel::Crew::Output output = parallel::Crew::Output::kError;
  /// Only the crew's leader calls this. It returns the status that all members exit with.
  std::function<int(parallel::Crew&)> lead;
};

/// The member starts the ranks that `run_on_ranks` would start, or the one that it would be.
PlaceInCrew place_in_crew(const LaunchOptions& options);

int run_in_crew(const parallel::CrewMember& member, const CrewCommand& command);

}  // namespace meshtrain::app
