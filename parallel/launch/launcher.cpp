#include "parallel/launch/launcher.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <optional>

#include "diagnostics/error.h"
#include "parallel/comm/network.h"
#include "parallel/launch/detail/rank_processes.h"
#include "parallel/launch/rendezvous.h"
#include "parallel/launch/restarts.h"
#include "parallel/launch/stop_signals.h"

namespace meshtrain::parallel {
namespace {

using Clock = std::chrono::steady_clock;

/// Blocks the signals that the launcher handles synchronously, with sigtimedwait.
class BlockedSignals {
 public:
  BlockedSignals() {
    std::signal(SIGCHLD, SIG_DFL);  // if it were ignored, there would be no exit statuses
    sigemptyset(&blocked_);
    sigaddset(&blocked_, SIGCHLD);
    for (const int number : stop_signals()) sigaddset(&blocked_, number);
    pthread_sigmask(SIG_BLOCK, &blocked_, &before_);
  }
  BlockedSignals(const BlockedSignals&) = delete;
  BlockedSignals& operator=(const BlockedSignals&) = delete;
  ~BlockedSignals() {
    while (take(0) > 0) {
    }
    pthread_sigmask(SIG_SETMASK, &before_, nullptr);
  }

  /// The next signal, or -1 after the timeout.
  [[nodiscard]] int take(int64_t milliseconds) const {
    const timespec timeout{.tv_sec = 0, .tv_nsec = milliseconds * 1'000'000};
    return sigtimedwait(&blocked_, nullptr, &timeout);
  }
  /// Sleeps, unless a stop signal comes first. Returns that signal, or 0.
  [[nodiscard]] int sleep(std::chrono::seconds pause) const {
    for (const auto end = Clock::now() + pause; Clock::now() < end;) {
      if (const int number = take(50); number > 0 && number != SIGCHLD) return number;
    }
    return 0;
  }
  [[nodiscard]] const sigset_t& before() const { return before_; }

 private:
  sigset_t blocked_{};
  sigset_t before_{};
};

Outcome supervise(RankProcesses& ranks, const BlockedSignals& signals, bool& stop_requested) {
  InterruptCounter interrupts;
  while (true) {
    const int number = signals.take(50);
    if (number == SIGINT && interrupts.is_second()) return {.status = 128 + SIGINT};
    if (number > 0 && number != SIGCHLD) {
      stop_requested = true;
      ranks.signal(number);
    }
    if (const std::optional<RanksEnd> end = ranks.poll()) return end->outcome;
  }
}

/// The failure that is being answered may be the file system's, which must not end the launcher.
std::optional<std::vector<int64_t>> saved_steps_if_known(const Restarts& restarts) {
  try {
    if (restarts.most > 0 && restarts.saved_steps) return restarts.saved_steps();
  } catch (const std::exception&) {
    return std::nullopt;
  }
  return std::nullopt;
}

int64_t checkpoints_since(const std::optional<std::vector<int64_t>>& before,
                          const Restarts& restarts) {
  const auto now = saved_steps_if_known(restarts);
  if (!before || !now) return 0;
  return std::ranges::count_if(
      *now, [&](int64_t step) { return std::ranges::count(*before, step) == 0; });
}

}  // namespace

bool InterruptCounter::is_second() {
  constexpr double kEchoSeconds = 0.2;
  if (first_seconds_ < 0) first_seconds_ = clock_.seconds();
  return clock_.seconds() - first_seconds_ > kEchoSeconds;
}

Outcome launch_ranks(int count, const std::vector<std::string>& arguments, Machines machines,
                     const Restarts& restarts) {
  raise_open_file_limit();
  std::optional<StoreSocket> socket;
  if (machines.index == 0) {
    machines.master_port = socket.emplace(machines.master_address, machines.master_port).port;
  }
  RankShare share{.first_rank = machines.index * count,
                  .count = count,
                  .world_size = machines.count * count,
                  .local_world_size = count,
                  .master_address = machines.master_address,
                  .master_port = machines.master_port,
                  .stays_on_loopback = machines.count == 1};
  const BlockedSignals signals;
  std::shared_ptr<void> store;
  bool stop_requested = false;
  RestartCount in_a_row(restarts.most);
  for (int restart = 0;; ++restart) {
    const auto saved_before = saved_steps_if_known(restarts);
    const Stopwatch attempt;
    share.restart = restart;
    std::optional<RankProcesses> ranks(std::in_place, share, arguments, signals.before());
    if (socket && !store) store = host_store(std::move(*socket));
    Outcome outcome = supervise(*ranks, signals, stop_requested);
    ranks.reset();
    if (outcome.status != 1 || stop_requested) return outcome;
    // The save that a run makes on its way out is no sign that it has recovered.
    const bool has_saved = checkpoints_since(saved_before, restarts) > (outcome.is_orderly ? 1 : 0);
    const auto pause = in_a_row.after_failure(has_saved, attempt.seconds());
    if (!pause) return outcome;
    restarts.announce(outcome, in_a_row.number(), *pause);
    if (const int request = signals.sleep(*pause)) return {.status = 128 + request};
  }
}

bool report_to_launcher(const std::string& error, Blame blame) {
  const char* descriptor = std::getenv(kReportVariable);
  if (descriptor == nullptr) return false;
  const std::string report = static_cast<char>(blame) + error;
  const auto number = static_cast<int>(std::strtol(descriptor, nullptr, 10));
  return ::write(number, report.data(), report.size()) == std::ssize(report);
}

}  // namespace meshtrain::parallel
