#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "parallel/launch/launcher.h"
#include "parallel/launch/rendezvous.h"

namespace meshtrain::parallel {

/// One of the processes that a launcher, or the user, has started for a `Crew`.
struct CrewMember {
  /// Its variables number the members, as they would number the ranks of one run.
  LaunchEnvironment launch;
  int slots = 1;  ///< The most ranks that it starts.
};

/// Processes that start the ranks of several runs in turn, as their children. A run may take fewer
/// ranks than there are, and its failure ends no member, so the launcher above them sees none.
///
/// The first member leads: it posts each run in the store, and collects the others' outcomes there.
/// It calls `run` and at last `dismiss`, while all others are in `serve`.
class Crew {
 public:
  /// Returns the signal that asks this process to stop, or 0.
  using StopSignal = std::function<int()>;
  /// The stream that the ranks' logs go to.
  enum class Output : uint8_t { kStandard, kError };

  /// Waits for all members. A rank runs `command` and the path of the run's input.
  /// `timeouts.operation` is the patience with a member or a lone rank that hangs.
  Crew(const CrewMember& member, Timeouts timeouts, std::vector<std::string> command,
       Output output = Output::kError);
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;
  ~Crew();

  [[nodiscard]] bool leads() const { return member_.launch.rank == 0; }
  /// Returns how many ranks the members can start, without those members that have been lost.
  [[nodiscard]] int ranks() const;
  /// Returns how many ranks of a run of that size are on the leader's machine.
  [[nodiscard]] int ranks_here(int world_size) const;
  /// Runs that many ranks on the first members. Rank 0 is the leader's.
  Outcome run(int world_size, const std::string& input, const StopSignal& stop_signal);
  /// Returns the stop signal that any member has received, or 0.
  int stop_request(const StopSignal& stop_signal);
  /// Has the other members end with this status.
  void dismiss(int status);

  /// Starts this member's ranks of each run, and returns the status to end with.
  int serve(const StopSignal& stop_signal);

 private:
  struct Card;
  struct Order;

  [[nodiscard]] Order order_for(int world_size) const;
  void carry_out(const Order& order, const StopSignal& stop_signal);
  Outcome collect(const Order& order, const StopSignal& stop_signal);
  int follow_orders(const StopSignal& stop_signal);
  void leave(int members);
  void pause() const;

  CrewMember member_;
  Timeouts timeouts_;
  std::vector<std::string> command_;
  Output output_;
  std::shared_ptr<void> own_store_;  ///< A member that is alone hosts it for its ranks.
  std::shared_ptr<c10d::Store> store_;
  std::vector<Card> cards_;  ///< Only the leader has them, one for each member.
  std::string name_;         ///< The leader draws it, since a launcher's store outlives a crew.
  int orders_ = 0;           ///< posted or followed so far
};

}  // namespace meshtrain::parallel
