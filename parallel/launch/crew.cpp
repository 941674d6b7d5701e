#include "parallel/launch/crew.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <map>
#include <random>
#include <system_error>
#include <thread>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "diagnostics/error.h"
#include "parallel/comm/network.h"
#include "parallel/launch/detail/rank_processes.h"
#include "parallel/launch/detail/roll_call.h"

namespace meshtrain::parallel {
namespace {

constexpr const char* kStopKey = "stop";
constexpr const char* kLeftKey = "left";

std::string card_key(int member) { return concat("card/", member); }
std::string order_key(int order) { return concat("order/", order); }
std::string failed_key(int order) { return concat("failed/", order); }
std::string end_key(int order, int member) { return concat("end/", order, "/", member); }

/// The store's values are a line of words, and after it a text of any bytes.
std::string text_after_words(const std::string& value) {
  return value.substr(value.find('\n') + 1);
}

std::string end_to_text(const RanksEnd& end) {
  return concat(end.outcome.status, " ", static_cast<int>(end.blame), "\n", end.outcome.error);
}

RanksEnd end_from_text(const std::string& text) {
  RanksEnd end{.outcome = {.error = text_after_words(text)}};
  int blame = 0;
  std::istringstream(text) >> end.outcome.status >> blame;
  end.blame = static_cast<Blame>(blame);
  return end;
}

/// A rank's own error says more than the run's verdict on it, and that more than a lost connection.
int worth_of(const RanksEnd& end) {
  if (end.outcome.status == 0) return 0;
  if (end.outcome.error.empty()) return 1;
  if (end.blame == Blame::kPeer) return 2;
  return end.blame == Blame::kNamed ? 3 : 4;
}

/// A file in memory, which children inherit. It leaves nothing behind, however this process ends.
class InheritedFile {
 public:
  explicit InheritedFile(const std::string& text) : file_(::memfd_create("meshtrain-input", 0)) {
    if (file_.get() < 0) throw std::system_error(errno, std::generic_category(), "memfd_create");
    io::File::update(path()).write(0, text);
  }

  [[nodiscard]] std::string path() const { return concat("/proc/self/fd/", file_.get()); }

 private:
  io::Descriptor file_;
};

/// A lone rank has no `Watch`, so its hang shows only in that it all but stops running. The thread
/// that renews the lease of its folder never stops.
class IdleClock {
 public:
  explicit IdleClock(std::chrono::seconds patience) : patience_(patience) {}

  /// It counts calls, not wall time, so that suspending the whole job is not a hang.
  bool has_run_out(std::chrono::nanoseconds processor_time, double seconds_between_calls) {
    constexpr double kLeastShareOfACore = 0.01;
    idle_ += std::chrono::duration<double>(seconds_between_calls);
    if (processor_time - when_last_busy_ > kLeastShareOfACore * patience_) {
      when_last_busy_ = processor_time;
      idle_ = {};
    }
    return idle_ > patience_;
  }

 private:
  std::chrono::duration<double> patience_;
  std::chrono::duration<double> idle_{};
  std::chrono::nanoseconds when_last_busy_{};  ///< as processor time
};

}  // namespace

/// What a member tells the leader of itself.
struct Crew::Card {
  int slots = 0;  ///< The leader sets it to 0 once it has lost the member.
  int ranks_on_its_machine = 0;
  std::string machine;
};

/// A run that the leader posts. One without ranks ends the crew.
struct Crew::Order {
  /// A member's ranks in the run.
  struct Place {
    int first_rank = 0;
    int count = 0;
    int local_world_size = 0;
  };

  static Order from_text(const std::string& text) {
    Order order{.input = text_after_words(text)};
    std::istringstream words(text.substr(0, text.find('\n')));
    words >> order.world_size >> order.status >> order.members >> order.store_prefix;
    int member = 0;
    for (Place place; words >> member >> place.first_rank >> place.count >> place.local_world_size;)
      order.places[member] = place;
    return order;
  }

  [[nodiscard]] std::string to_text() const {
    std::string words = concat(world_size, " ", status, " ", members, " ", store_prefix);
    for (const auto& [member, place] : places) {
      words +=
          concat(" ", member, " ", place.first_rank, " ", place.count, " ", place.local_world_size);
    }
    return concat(words, "\n", input);
  }

  int world_size = 0;
  int status = 0;   ///< to end with
  int members = 0;  ///< that are not lost
  std::string store_prefix;
  std::map<int, Place> places;  ///< by member
  std::string input;
};

Crew::Crew(const CrewMember& member, Timeouts timeouts, std::vector<std::string> command,
           Output output)
    : member_(member), timeouts_(timeouts), command_(std::move(command)), output_(output) {
  raise_open_file_limit();
  std::signal(SIGCHLD, SIG_DFL);  // if it were ignored, there would be no exit statuses
  LaunchEnvironment& launch = member_.launch;
  if (launch.world_size == 1) {
    launch.master_address = Machines().master_address;
    StoreSocket socket(launch.master_address, 0);
    launch.master_port = socket.port;
    own_store_ = host_store(std::move(socket));
  } else {
    launch.master_address = reachable_master(launch);
  }
  store_ = meet_at_store(launch, timeouts.connect);
  // The machines' names may be alike, as in containers, but their addresses are not.
  store_->set(card_key(launch.rank),
              concat(member.slots, " ", member.slots * launch.local_world_size, " ",
                     own_address_towards(launch.master_address).value_or("")));
  if (!leads()) return;
  name_ = concat(std::random_device()());
  for (int other = 0; other < launch.world_size; ++other) {
    Card& card = cards_.emplace_back();
    std::istringstream(store_->get_to_str(card_key(other))) >> card.slots >>
        card.ranks_on_its_machine >> card.machine;
  }
}

Crew::~Crew() = default;

int Crew::ranks() const {
  int total = 0;
  for (const Card& card : cards_) total += card.slots;
  return total;
}

int Crew::ranks_here(int world_size) const {
  return order_for(world_size).places.at(0).local_world_size;
}

Crew::Order Crew::order_for(int world_size) const {
  Order order{.world_size = world_size, .store_prefix = concat(name_, "/", orders_)};
  std::map<std::string, int> on_machine;
  for (int member = 0, taken = 0; member < std::ssize(cards_); ++member) {
    const Card& card = cards_[member];
    if (card.slots > 0) ++order.members;
    const int count = std::min(card.slots, world_size - taken);
    if (count == 0) continue;
    order.places[member] = {.first_rank = taken, .count = count};
    on_machine[card.machine] += count;
    taken += count;
  }
  for (auto& [member, place] : order.places) {
    const Card& card = cards_[member];
    place.local_world_size = std::min(on_machine[card.machine], card.ranks_on_its_machine);
  }
  return order;
}

Outcome Crew::run(int world_size, const std::string& input, const StopSignal& stop_signal) {
  if (world_size > ranks()) {
    return {.status = 1,
            .error = concat("it needs ", world_size, " ranks, and only ", ranks(), " are left")};
  }
  Order order = order_for(world_size);
  order.input = input;
  store_->set(order_key(orders_), order.to_text());
  carry_out(order, stop_signal);
  Outcome outcome = collect(order, stop_signal);
  ++orders_;
  return outcome;
}

void Crew::carry_out(const Order& order, const StopSignal& stop_signal) {
  const LaunchEnvironment& launch = member_.launch;
  const Order::Place& place = order.places.at(launch.rank);
  const InheritedFile input(order.input);
  std::vector<std::string> arguments = command_;
  arguments.push_back(input.path());
  sigset_t mask{};
  pthread_sigmask(SIG_SETMASK, nullptr, &mask);
  const bool has_siblings = launch.local_world_size > 1;
  std::optional<RanksEnd> end;
  {
    RankProcesses ranks(
        {.first_rank = place.first_rank,
         .count = place.count,
         .world_size = order.world_size,
         .first_local_rank = launch.local_rank,
         .local_world_size = place.local_world_size,
         .master_address = launch.master_address,
         .master_port = launch.master_port,
         .store_prefix = order.store_prefix,
         .launcher = has_siblings ? std::optional(launcher_process()) : std::nullopt,
         .stays_on_loopback = launch.world_size == 1,
         .prints_to_standard_error = output_ == Output::kError},
        arguments, mask);
    IdleClock idle(timeouts_.operation);
    for (bool is_stopping = false; !(end = ranks.poll()); pause()) {
      const int request = stop_request(stop_signal);
      if (request != 0 && !std::exchange(is_stopping, true)) ranks.signal(request);
      if (store_->check({failed_key(orders_)})) ranks.expect_failure();
      if (order.world_size > 1 ||
          !idle.has_run_out(ranks.processor_time(), seconds_between_looks(launch.world_size)))
        continue;
      end = {.outcome = {
                 .status = 1,
                 .error = concat("rank 0 hangs: it has not run within ",
                                 "comm.train_timeout_seconds = ", timeouts_.operation.count())}};
      break;
    }
  }
  if (!end->outcome.error.empty()) store_->set(failed_key(orders_), "yes");
  store_->set(end_key(orders_, launch.rank), end_to_text(*end));
}

// The leader's own ranks have ended, so the others' do soon, unless their machine is gone.
Outcome Crew::collect(const Order& order, const StopSignal& stop_signal) {
  std::vector<std::string> keys;
  keys.reserve(order.places.size());
  for (const auto& [member, place] : order.places) keys.push_back(end_key(orders_, member));
  constexpr std::chrono::seconds kTimeToEndRanks{5};
  keep_trying(timeouts_.operation + kTimeToEndRanks,
              [&] { return store_->check(keys) || stop_request(stop_signal) != 0; });
  if (const int request = stop_request(stop_signal)) return {.status = 128 + request};
  RanksEnd cause;
  std::vector<int> lost;
  for (const auto& [member, place] : order.places) {
    if (const std::string key = end_key(orders_, member); store_->check({key})) {
      const RanksEnd end = end_from_text(store_->get_to_str(key));
      if (worth_of(end) > worth_of(cause)) cause = end;
      continue;
    }
    cards_[member].slots = 0;
    for (int rank = 0; rank < place.count; ++rank) lost.push_back(place.first_rank + rank);
  }
  if (lost.empty()) return cause.outcome;
  store_->set(failed_key(orders_), "yes");
  return {.status = 1,
          .error = concat("the process that started ", name_ranks(lost),
                          " does not answer, so it or its machine is stuck or gone")};
}

int Crew::stop_request(const StopSignal& stop_signal) {
  const int own = stop_signal();
  if (own == 0) return static_cast<int>(store_->add(kStopKey, 0));
  store_->set(kStopKey, concat(own));
  return own;
}

void Crew::dismiss(int status) {
  Order order = order_for(0);
  order.status = status;
  try {
    store_->set(order_key(orders_), order.to_text());
  } catch (const c10::DistError&) {
    return;  // The launcher's store has gone, by which the others end too.
  }
  leave(order.members);
}

// A launcher ends its store and all its processes once one has exited with an error. So none exits
// before all have read the status.
void Crew::leave(int members) {
  constexpr std::chrono::seconds kTimeToRead{15};
  try {
    store_->add(kLeftKey, 1);
    keep_trying(kTimeToRead, [&] { return store_->add(kLeftKey, 0) >= members; });
  } catch (const c10::DistError&) {
    return;  // The store's host has seen that all have read it, and has left.
  }
}

int Crew::serve(const StopSignal& stop_signal) {
  try {
    return follow_orders(stop_signal);
  } catch (const c10::DistError&) {
    if (const int request = stop_signal()) return 128 + request;
    throw PeerError("the first process or its machine is gone, since the store at ",
                    member_.launch.master_address, ":", member_.launch.master_port,
                    " does not answer; see its log");
  }
}

int Crew::follow_orders(const StopSignal& stop_signal) {
  while (true) {
    if (store_->check({order_key(orders_)})) {
      const Order order = Order::from_text(store_->get_to_str(order_key(orders_)));
      if (order.world_size == 0) {
        leave(order.members);
        return order.status;
      }
      if (order.places.contains(member_.launch.rank)) carry_out(order, stop_signal);
      ++orders_;
    } else if (stop_signal() != 0) {
      // The leader may be tokenizing for long, so this does not wait for its answer.
      const int request = stop_request(stop_signal);
      leave(0);
      return 128 + request;
    } else {
      pause();
    }
  }
}

void Crew::pause() const {
  std::this_thread::sleep_for(
      std::chrono::duration<double>(seconds_between_looks(member_.launch.world_size)));
}

}  // namespace meshtrain::parallel
