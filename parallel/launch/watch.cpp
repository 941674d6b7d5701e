#include "parallel/launch/watch.h"

#include <algorithm>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "diagnostics/stopwatch.h"
#include "diagnostics/text.h"
#include "parallel/launch/detail/roll_call.h"

namespace meshtrain::parallel {
namespace {

constexpr const char* kAlarms = "watch/alarms";
constexpr const char* kAnswers = "watch/answers";
constexpr const char* kVerdict = "watch/verdict";

std::string whereabouts_of(int rank) { return concat("watch/whereabouts/", rank); }

}  // namespace

Watch::Watch(const Meeting& meeting, Activity activity, std::chrono::seconds patience,
             std::function<void(const Verdict&)> on_verdict)
    : meeting_(meeting),
      activity_(std::move(activity)),
      patience_(patience),
      on_verdict_(std::move(on_verdict)),
      interval_(seconds_between_looks(meeting.size)),
      thread_(std::async(std::launch::async, [this] {
        try {
          return keep_watch();
        } catch (const std::exception&) {
          return false;  // The store has gone. Unless the run is over, a collective fails too.
        }
      })) {}

Watch::~Watch() {
  const std::scoped_lock lock(mutex_);
  requests_.stop = true;
  requested_.notify_one();
}

void Watch::announce(const Verdict& verdict, bool linger) {
  {
    const std::scoped_lock lock(mutex_);
    requests_.announce = verdict;
    requested_.notify_one();
  }
  thread_.wait_for(std::chrono::seconds(1));
  if (linger) std::this_thread::sleep_for(3 * interval_);
}

bool Watch::inquire() {
  {
    const std::scoped_lock lock(mutex_);
    requests_.inquire = true;
    requested_.notify_one();
  }
  return thread_.wait_for(2 * time_to_answer()) == std::future_status::ready && thread_.get();
}

Watch::Seconds Watch::time_to_answer() const { return std::chrono::seconds(1) + (3 * interval_); }

Watch::Requests Watch::next_requests() {
  std::unique_lock lock(mutex_);
  requested_.wait_for(lock, interval_,
                      [&] { return requests_.stop || requests_.inquire || requests_.announce; });
  return requests_;
}

bool Watch::keep_watch() {
  c10d::Store& store = *meeting_.store;
  while (true) {
    const Requests requests = next_requests();
    if (requests.stop || activity_.finished()) return false;
    if (requests.announce) {
      raise(*requests.announce);
      return false;
    }
    store.add(beat_of(meeting_.rank), 1);
    const bool suspects = requests.inquire || neighbour_is_silent();
    const int64_t alarms = store.add(kAlarms, suspects ? 1 : 0);
    if (alarms == 0) continue;
    store.set(whereabouts_of(meeting_.rank), activity_.now().to_text());
    store.add(kAnswers, 1);
    const bool asks = suspects && alarms == 1;
    if (asks) question_all();
    on_verdict_(await_verdict().value_or(
        Verdict{.cause = "a rank failed, and went before it had said why"}));
    return true;
  }
}

// Counts polls, not wall time, so that suspending the whole run is not a missed heartbeat.
bool Watch::neighbour_is_silent() {
  const int neighbour = (meeting_.rank + 1) % meeting_.size;
  const int64_t beat = meeting_.store->add(beat_of(neighbour), 0);
  silent_intervals_ = std::exchange(neighbours_beat_, beat) == beat ? silent_intervals_ + 1 : 0;
  const Seconds overdue = (interval_ * silent_intervals_) - time_to_answer();
  if (overdue <= Seconds::zero()) return false;
  // Gloo can leave a send to a dead rank waiting, and that rank's successor would wait with it.
  return overdue > patience_ || meeting_.store->check({successor_of(neighbour)});
}

void Watch::question_all() {
  c10d::Store& store = *meeting_.store;
  for (const Stopwatch waiting;
       store.add(kAnswers, 0) < meeting_.size && waiting.seconds() < time_to_answer().count();) {
    if (store.check({kVerdict})) return;
    std::this_thread::sleep_for(interval_ / 10);
  }
  std::vector<std::optional<Whereabouts>> ranks(meeting_.size);
  for (int rank = 0; rank < meeting_.size; ++rank) {
    const std::string key = whereabouts_of(rank);
    if (store.check({key})) ranks[rank] = Whereabouts::from_text(store.get_to_str(key));
  }
  raise({.cause = explain_standstill(ranks)});
}

std::optional<Verdict> Watch::await_verdict() {
  c10d::Store& store = *meeting_.store;
  for (const Stopwatch waiting; !store.check({kVerdict});) {
    if (waiting.seconds() > 2 * time_to_answer().count()) return std::nullopt;
    std::this_thread::sleep_for(interval_ / 4);
  }
  const std::string text = store.get_to_str(kVerdict);
  // The store goes down with the first machine, and the others may not have read it yet.
  if (meeting_.rank < meeting_.ranks_here) std::this_thread::sleep_for(interval_);
  return Verdict{.status = std::stoi(text), .cause = text.substr(text.find(' ') + 1)};
}

// The first verdict stands.
void Watch::raise(const Verdict& verdict) {
  meeting_.store->compareSet(kVerdict, "", concat(verdict.status, " ", verdict.cause));
  meeting_.store->add(kAlarms, 1);
}

}  // namespace meshtrain::parallel
