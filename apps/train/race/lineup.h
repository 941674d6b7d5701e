#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "apps/train/race/layout_option.h"
#include "planner/calibration.h"

namespace meshtrain::app {

/// The ranks that a race may use.
struct RanksAtHand {
  int count = 1;
  /// Returns how many ranks of a run of that size are on this machine.
  std::function<int(int world_size)> on_this_machine = std::identity();
};

/// One layout of a race, ready to run or refused.
struct Entry {
  job::Config config;                  ///< Its dump folder is the entry's name.
  std::optional<std::string> refusal;  ///< Why `train` would not start it.
  std::string flags;                   ///< What to add to the user's config to train this way.
  std::optional<planner::Estimate> estimate;
  const planner::Machine* machine = nullptr;  ///< That of the estimate, which the lineup owns.
  bool changes_training = false;              ///< through a key of its own
};

/// Makes the configs of a race. All have one global batch, start from the same weights, log every
/// step and save nothing. Each has the local batch, schedule and recomputation that suit its
/// layout.
class Lineup {
 public:
  /// `given` is the config with the command line's keys, which `pinned` names.
  Lineup(job::Config given, std::set<std::string> pinned, RanksAtHand ranks);

  /// Enters the planner's best few layouts of all the ranks. From then on each run is short, on a
  /// schedule of the learning rate that is `planned_steps` long. Call it before `add`.
  void search(int64_t planned_steps);
  /// Enters these layouts. It throws only for a key that is wrong, and else notes a refusal.
  void add(const std::vector<LayoutOption>& options);

  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }

 private:
  void shorten_runs(int64_t planned_steps);
  Entry& enter(const LayoutOption& option);
  void tune(Entry& entry, const LayoutOption& option);
  void settle(Entry& entry, const LayoutOption& option, planner::Estimate estimate);
  const planner::Machine& machine_for(const job::ComputeKeys& compute, int world_size);

  job::Config given_;
  std::set<std::string> pinned_;
  RanksAtHand ranks_;
  job::Config common_;  ///< `given_` as a race runs it
  /// The planner measures a CPU, so each is made once. They go by dtype, device and ranks.
  std::map<std::tuple<c10::ScalarType, job::DeviceKind, int>, planner::Machine> machines_;
  std::vector<Entry> entries_;
};

/// Returns the layouts of a ranking that are worth timing, the most promising first.
std::vector<planner::Estimate> shortlist_of(const std::vector<planner::Estimate>& ranking);

}  // namespace meshtrain::app
