#include "parallel/comm/ledger.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "diagnostics/stopwatch.h"
#include "parallel/comm/axes.h"

namespace meshtrain::parallel {
namespace {

constexpr auto kFirstAxisPart = static_cast<size_t>(Part::kPp);
static_assert(kFirstAxisPart + kEp == static_cast<size_t>(Part::kEp));

}  // namespace

const char* name_of(Part part) {
  switch (part) {
    case Part::kCompute:
      return "compute";
    case Part::kOptimizer:
      return "optimizer";
    case Part::kData:
      return "data";
    case Part::kBubble:
      return "bubble";
    case Part::kSync:
      return "sync";
    case Part::kOther:
      return "other";
    default:
      return kAxes.at(static_cast<size_t>(part) - kFirstAxisPart).name;
  }
}

double Times::total() const { return std::accumulate(seconds.begin(), seconds.end(), 0.0); }

/// This rank's end of a group of two pipeline ranks.
struct Ledger::Channel {
  /// The moments count from the arrival of the step's totals, which all ranks see at about the same
  /// time. So they are negative, and the ranks' clocks need not agree.
  struct Transfer {
    double started = 0;
    double wait_began = 0;
    double wait_ended = 0;
  };

  int peer = 0;
  std::vector<Transfer> transfers;
};

struct Ledger::State {
  struct Charge {
    Part to;
    bool waits = false;
    Channel* channel = nullptr;
    size_t transfer = 0;
    Part from = Part::kOther;
    device::Stream::Event begin;
    device::Stream::Event end;
  };

  void read_clock() {
    const double now = clock.seconds();
    const double lap = now - std::exchange(last_reading, now);
    if (!entered) return;
    times[*entered] += lap;
    if (entered == Part::kSync) times.waited += lap;
  }

  void run(Charge charge, Work work) {
    if (!entered) {
      work();
      return;
    }
    charge.from = *entered;
    charge.begin = compute->record_time();
    work();
    charge.end = compute->record_time();
    pending.push_back(std::move(charge));
  }

  /// A group of no axis belongs to the work that uses it, as Muon's do to the optimizer. In forward
  /// and backward such a group sums the totals, where a pipeline's ranks idle until the last ends.
  [[nodiscard]] Part part_of_group(Part own) const {
    if (own != Part::kSync) return own;
    if (entered != Part::kCompute) return entered.value_or(own);
    return channels.empty() ? Part::kSync : Part::kBubble;
  }

  void book(const Charge& charge, const device::Stream::Event& origin) {
    const double length = compute->seconds_between(charge.begin, charge.end);
    times[charge.from] -= length;
    times[charge.to] += length;
    if (charge.waits) times.waited += length;
    if (charge.channel == nullptr) return;
    Channel::Transfer& transfer = charge.channel->transfers.at(charge.transfer);
    const double began = -compute->seconds_between(charge.begin, origin);
    (charge.waits ? transfer.wait_began : transfer.started) = began;
    if (charge.waits) transfer.wait_ended = began + length;
  }

  std::shared_ptr<device::Stream> compute;
  bool concurrent = false;
  Stopwatch clock;
  double last_reading = 0;
  std::optional<Part> entered;
  Times times;
  std::vector<Charge> pending;
  std::map<std::string, Channel> channels;  ///< Both ends have them in the order of their names.
};

Ledger::Account::Ticket Ledger::Account::start(Work work) const {
  // Starting takes nothing from a GPU's compute stream, so only the bubble needs events here.
  if (!state_ || !state_->entered || (state_->concurrent && channel_ == nullptr)) {
    work();
    return std::nullopt;
  }
  Ticket ticket;
  if (channel_ != nullptr) {
    ticket = channel_->transfers.size();
    channel_->transfers.emplace_back();
  }
  state_->run(
      {.to = state_->part_of_group(part_), .channel = channel_, .transfer = ticket.value_or(0)},
      work);
  return ticket;
}

void Ledger::Account::wait(Ticket ticket, Work work) const {
  if (!state_) {
    work();
    return;
  }
  state_->run({.to = state_->part_of_group(part_),
               .waits = true,
               .channel = ticket ? channel_ : nullptr,
               .transfer = ticket.value_or(0)},
              work);
}

Ledger::Ledger(const device::Streams& streams)
    : state_(std::make_shared<State>(
          State{.compute = streams.compute, .concurrent = streams.concurrent})) {}

Ledger::Account Ledger::account(const std::string& name, std::optional<int> peer) const {
  Account opened;
  opened.state_ = state_;
  for (size_t axis = 0; axis < kAxes.size(); ++axis) {
    if (name.starts_with(kAxes.at(axis).groups))
      opened.part_ = static_cast<Part>(kFirstAxisPart + axis);
  }
  if (opened.part_ == Part::kPp && peer)
    opened.channel_ = &state_->channels.try_emplace(name, Channel{.peer = *peer}).first->second;
  return opened;
}

void Ledger::enter(Part part) const {
  state_->read_clock();
  state_->entered = part;
}

void Ledger::stop() const {
  state_->read_clock();
  state_->entered.reset();
}

void Ledger::charge(Part part, Work work) const { state_->run({.to = part}, work); }

void Ledger::settle() const {
  std::vector<State::Charge>& pending = state_->pending;
  if (pending.empty() || !state_->compute->has_passed(pending.back().end)) return;
  for (const State::Charge& charge : pending) state_->book(charge, pending.back().end);
  pending.clear();
}

void Ledger::find_bubble(const std::function<void(std::vector<Starts>&)>& swap) const {
  std::vector<Starts> starts;
  for (const auto& [name, channel] : state_->channels) {
    std::vector<double>& own = starts.emplace_back(Starts{.peer = channel.peer}).seconds;
    for (const Channel::Transfer& transfer : channel.transfers) own.push_back(transfer.started);
  }
  swap(starts);
  double idle = 0;
  auto theirs = starts.begin();
  for (auto& [name, channel] : state_->channels) {
    auto started = (theirs++)->seconds.begin();
    for (const Channel::Transfer& own : channel.transfers)
      idle += std::clamp(*started++, own.wait_began, own.wait_ended) - own.wait_began;
    channel.transfers.clear();
  }
  state_->times[Part::kPp] -= idle;
  state_->times[Part::kBubble] += idle;
}

double Ledger::seconds() const {
  state_->read_clock();
  return state_->times.total();
}

Times Ledger::take() const {
  settle();
  state_->read_clock();
  return std::exchange(state_->times, {});
}

}  // namespace meshtrain::parallel
