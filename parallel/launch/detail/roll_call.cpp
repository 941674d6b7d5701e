#include "parallel/launch/detail/roll_call.h"

#include <algorithm>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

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
    // Our own launcher knows a first start, where a taken place can only be the user's mistake.
    bool may_be_stale =
        launch_.launcher_hosts_store && (launch_.restart_count > 0 || !has_own_launcher());
    for (round_ = current_round();; round_ = current_round()) {
      keys_ = c10::make_intrusive<c10d::PrefixStore>(round_, store_);
      const std::string conflict = take_place();
      if (!conflict.empty() && !may_be_stale) throw InputError(conflict);
      may_be_stale = false;
      // Ranks that arrived in an old round and have died do not answer a second time.
      if (conflict.empty() && all_answer("arrived") && all_answer("alive")) return keys_;
      store_->compareSet("round", round_, concat(std::stoi(round_) + 1));
    }
  }

 private:
  std::string current_round() { return store_->compareSet("round", "", "0"); }

  /// Claims this rank in the round. Returns the conflict, or an empty string on success.
  std::string take_place() {
    const std::string own_size = concat(launch_.world_size);
    if (const std::string size = keys_->compareSet("world size", "", own_size); size != own_size) {
      return concat("rank ", launch_.rank, " was started for a run of ", own_size,
                    " ranks, and another for one of ", size,
                    ". Give each machine the same --nnodes and --nproc");
    }
    if (keys_->add(concat("rank ", launch_.rank), 1) == 1) return "";
    return concat("two processes at ", launch_.master_address, ":", launch_.master_port,
                  " are rank ", launch_.rank,
                  ". Give each machine its own --node-rank, and each run its own port");
  }

  /// False if a newer round has begun.
  bool all_answer(const std::string& call) {
    keys_->set(concat(call, " ", launch_.rank), "yes");
    keys_->add(call, 1);
    const auto complete = [&] { return keys_->add(call, 0) >= launch_.world_size; };
    if (keep_trying(patience_, [&] { return complete() || current_round() != round_; })) {
      return complete();
    }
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
};

}  // namespace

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
