#include "parallel/launch/detail/roll_call.h"

#include <algorithm>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>

#include "diagnostics/error.h"
#include "diagnostics/stopwatch.h"

namespace meshtrain::parallel {
namespace {

/// The rendezvous barrier. Each start or restart is a round with its own store keys. A launcher's
/// restart count cannot number the rounds, since each machine counts only its own failures.
/// Instead, a process that finds its rank taken opens the next round, and those waiting in an older
/// one follow.
class RollCall {
 public:
  RollCall(Store store, LaunchEnvironment launch, std::chrono::seconds patience)
      : store_(std::move(store)), launch_(std::move(launch)), patience_(patience) {}

  Store run() {
    try {
      return go_through_rounds();
    } catch (const c10::DistError&) {
      if (!came_back_) throw;
      return {};
    }
  }

 private:
  Store go_through_rounds() {
    // After a restart the place is known to be stale. Other launchers do not say if theirs is one.
    bool is_stale =
        launch_.launcher_hosts_store && (launch_.restart_count > 0 || !has_own_launcher());
    for (round_ = current_round();; round_ = current_round()) {
      keys_ = c10::make_intrusive<c10d::PrefixStore>(round_, store_);
      const bool has_place = take_place(std::exchange(is_stale, false));
      // Ranks that arrived in an old round and have died do not answer a second time.
      if (has_place && all_answer("arrived") && all_answer("alive")) return keys_;
      store_->compareSet("round", round_, concat(std::stoi(round_) + 1));
    }
  }

  std::string current_round() { return store_->compareSet("round", "", "0"); }

  /// Claims this rank in the round. Returns false if an earlier start of the run has it, and
  /// refuses if a process that lives does.
  bool take_place(bool is_stale) {
    const std::string own_size = concat(launch_.world_size);
    if (const std::string size = keys_->compareSet("world size", "", own_size); size != own_size) {
      if (is_stale) return false;
      throw InputError("rank ", launch_.rank, " was started for a run of ", own_size,
                       " ranks, and another for one of ", size,
                       ". Give each machine the same --nnodes and --nproc");
    }
    if (keys_->add(concat("rank ", launch_.rank), 1) == 1) return true;
    came_back_ = true;
    if (is_stale || !holder_lives()) {
      keys_->set(successor_of(launch_.rank), "yes");
      return false;
    }
    throw InputError("two processes at ", launch_.master_address, ":", launch_.master_port,
                     " are rank ", launch_.rank,
                     ". Give each machine its own --node-rank, and each run its own port");
  }

  /// One heartbeat would not do, since a process that is on its way out may still give a few.
  bool holder_lives() {
    constexpr int kBeats = 10;
    const std::chrono::seconds silence(
        3 + static_cast<int>(3 * seconds_between_looks(launch_.world_size)));
    const auto beat = [&] { return keys_->add(beat_of(launch_.rank), 0); };
    const Stopwatch listening;
    for (int heard = 0; heard < kBeats || listening.seconds() < 2; ++heard) {
      const int64_t last = beat();
      const bool has_news =
          keep_trying(silence, [&] { return beat() != last || current_round() != round_; });
      if (!has_news || current_round() != round_) return false;
    }
    return true;
  }

  /// Waits until all ranks have answered the call. Returns false if a newer round has begun.
  bool all_answer(const std::string& call) {
    keys_->set(concat(call, " ", launch_.rank), "yes");
    keys_->add(call, 1);
    const auto complete = [&] { return keys_->add(call, 0) >= launch_.world_size; };
    const auto is_over = [&] {
      keys_->add(beat_of(launch_.rank), 1);
      return complete() || current_round() != round_;
    };
    if (keep_trying(patience_, is_over)) return complete();
    std::vector<int> missing;
    for (int rank = 0; rank < launch_.world_size; ++rank) {
      if (!keys_->check({concat(call, " ", rank)})) missing.push_back(rank);
    }
    if (missing.empty()) return true;
    // The store may go with this process, so the others get a moment to learn the same.
    std::this_thread::sleep_for(std::chrono::seconds(1));
    throw PeerError(name_ranks(missing), " of ", launch_.world_size, " never arrived at ",
                    launch_.master_address, ":", launch_.master_port,
                    " within comm.init_timeout_seconds = ", patience_.count(), kIfTokenizing);
  }

  Store store_;
  LaunchEnvironment launch_;
  std::chrono::seconds patience_;
  std::string round_;
  Store keys_;
  bool came_back_ = false;  ///< whether the store has seen this rank before
};

}  // namespace

std::string beat_of(int rank) { return concat("beat/", rank); }

std::string successor_of(int rank) { return concat("successor/", rank); }

double seconds_between_looks(int ranks) { return std::max(0.2, ranks / 1000.0); }

bool keep_trying(std::chrono::seconds patience, const std::function<bool()>& attempt) {
  for (const Stopwatch waiting; !attempt();) {
    if (waiting.seconds() > static_cast<double>(patience.count())) return false;
    std::this_thread::sleep_for(
        std::chrono::duration<double>(std::clamp(waiting.seconds() / 20, 0.001, 0.25)));
  }
  return true;
}

Store call_the_roll(const Store& store, const LaunchEnvironment& launch,
                    std::chrono::seconds patience) {
  return RollCall(store, launch, patience).run();
}

}  // namespace meshtrain::parallel
