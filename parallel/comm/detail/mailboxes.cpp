#include "parallel/comm/detail/mailboxes.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <thread>

#include "diagnostics/stopwatch.h"
#include "diagnostics/text.h"

namespace meshtrain::parallel {
namespace {

constexpr size_t kCacheLine = 64;
constexpr std::chrono::milliseconds kLongestSleep(100);

}  // namespace

/// Where the two ends of a message meet. Messages are numbered from 1 for each sender and receiver,
/// and number `n + kSlots` takes the slot once `n` is done. So a slot needs no reset.
struct alignas(kCacheLine) Mailboxes::Slot {
  struct End {
    std::atomic<uint64_t> number;  ///< written last, and 0 once it is withdrawn
    std::atomic<uint64_t> address;
    std::atomic<uint64_t> check;  ///< of the tag and the size
  };

  std::array<End, 2> ends;  ///< the receiver's and the sender's
  std::atomic<uint64_t> claimed;
  std::atomic<uint64_t> done;
};

struct alignas(kCacheLine) Mailboxes::Doorbell {
  std::atomic<uint32_t> rings;  ///< a futex
  std::atomic<bool> is_asleep;
};

/// This rank's end of a message.
struct Mailboxes::Transfer {
  [[nodiscard]] uint64_t number_before() const { return number > kSlots ? number - kSlots : 0; }
  [[nodiscard]] Slot::End& own_end() const { return slot->ends[sends ? 1 : 0]; }
  [[nodiscard]] Slot::End& other_end() const { return slot->ends[sends ? 0 : 1]; }
  [[nodiscard]] bool is_published() const { return published; }
  [[nodiscard]] bool is_done() const { return slot->done >= number; }
  /// Only one end succeeds.
  [[nodiscard]] bool claim() const {
    uint64_t expected = number_before();
    return slot->claimed.compare_exchange_strong(expected, number);
  }

  at::Tensor tensor;
  int peer;
  bool sends;
  uint64_t number;
  uint64_t check;
  Slot* slot;
  bool published = false;
};

size_t Mailboxes::bytes_for(int ranks) {
  return ranks * (sizeof(Doorbell) + (sizeof(Slot) * kSlots * ranks));
}

Mailboxes::Mailboxes(std::shared_ptr<SharedSegment> segment, size_t offset, int rank, int size,
                     std::chrono::microseconds spin)
    : segment_(std::move(segment)),
      base_(static_cast<char*>(segment_->data()) + offset),
      rank_(rank),
      size_(size),
      spin_(spin),
      sent_(size),
      received_(size) {}

// After a failure, the other end must not come to copy into memory that has been freed.
Mailboxes::~Mailboxes() {
  std::erase_if(unfinished_, [](const auto& transfer) { return !transfer->published; });
  for (const auto& transfer : unfinished_) transfer->own_end().number = 0;
  std::erase_if(unfinished_, [](const auto& transfer) { return transfer->claim(); });
  const auto is_being_copied = [&](const auto& transfer) {
    return !transfer->is_done() && transfer->other_end().number == transfer->number &&
           segment_->is_alive(transfer->peer);
  };
  for (const Stopwatch waiting;
       std::ranges::any_of(unfinished_, is_being_copied) && waiting.seconds() < 10;)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

Mailboxes::Doorbell& Mailboxes::doorbell_of(int rank) const {
  return reinterpret_cast<Doorbell*>(base_)[rank];
}

Mailboxes::Slot& Mailboxes::slot_of(int from, int to, uint64_t number) const {
  auto* slots = reinterpret_cast<Slot*>(base_ + (sizeof(Doorbell) * size_));
  return slots[(((int64_t{from} * size_) + to) * kSlots) + (number % kSlots)];
}

void Mailboxes::ring(int rank) const {
  Doorbell& bell = doorbell_of(rank);
  ++bell.rings;
  if (bell.is_asleep) ::syscall(SYS_futex, &bell.rings, FUTEX_WAKE, 1);
}

bool Mailboxes::await_ring(uint32_t rings) const {
  Doorbell& bell = doorbell_of(rank_);
  const auto end_of_spin = std::chrono::steady_clock::now() + spin_;
  while (bell.rings == rings && std::chrono::steady_clock::now() < end_of_spin) {
  }
  if (bell.rings != rings) return true;
  const timespec limit{.tv_nsec = std::chrono::nanoseconds(kLongestSleep).count()};
  bell.is_asleep = true;
  const bool timed_out =
      ::syscall(SYS_futex, &bell.rings, FUTEX_WAIT, rings, &limit) != 0 && errno == ETIMEDOUT;
  bell.is_asleep = false;
  return !timed_out;
}

void Mailboxes::publish(Transfer& transfer) const {
  if (transfer.published || transfer.slot->done < transfer.number_before()) return;
  Slot::End& own = transfer.own_end();
  own.address = reinterpret_cast<uint64_t>(transfer.tensor.const_data_ptr());
  own.check = transfer.check;
  own.number = transfer.number;
  transfer.published = true;
  ring(transfer.peer);
}

void Mailboxes::copy_if_ready(const Transfer& transfer) const {
  const Slot::End& other = transfer.other_end();
  if (!transfer.published || other.number != transfer.number || other.check != transfer.check ||
      !transfer.claim()) {
    return;
  }
  void* own = transfer.tensor.data_ptr();
  if (transfer.sends) {
    segment_->write(transfer.peer, own, other.address, transfer.tensor.nbytes());
  } else {
    segment_->read(transfer.peer, other.address, own, transfer.tensor.nbytes());
  }
  transfer.slot->done = transfer.number;
  ring(transfer.peer);
}

// The timeout counts sleeps and not the clock, so a run that is suspended as a whole goes on.
void Mailboxes::drive(const Transfers& transfers, bool (Transfer::*is_ready)() const,
                      std::chrono::seconds timeout) {
  const auto is_late = [&](const auto& transfer) { return !std::invoke(is_ready, *transfer); };
  for (std::chrono::milliseconds slept(0); std::ranges::any_of(transfers, is_late);) {
    const uint32_t rings = doorbell_of(rank_).rings;
    for (const auto& transfer : transfers) {
      publish(*transfer);
      copy_if_ready(*transfer);
    }
    if (std::ranges::none_of(transfers, is_late)) break;
    if (await_ring(rings)) continue;
    for (const auto& transfer : transfers) {
      if (!segment_->is_alive(transfer->peer) && is_late(transfer))
        throw std::runtime_error("another rank has exited");
    }
    slept += kLongestSleep;
    if (slept >= timeout)
      throw TimedOut(concat("another rank did not answer within ", timeout.count(), " s"));
  }
}

Wait Mailboxes::post(const std::vector<Message>& sends, const std::vector<Message>& receives,
                     int tag, std::chrono::seconds timeout) {
  Transfers transfers;
  const auto add = [&](const Message& message, bool is_send) {
    const int peer = message.peer;
    const uint64_t number = ++(is_send ? sent_ : received_).at(peer);
    const auto& transfer = transfers.emplace_back(std::make_shared<Transfer>(
        Transfer{.tensor = message.tensor,
                 .peer = peer,
                 .sends = is_send,
                 .number = number,
                 .check = (static_cast<uint64_t>(tag) << 33U) ^ message.tensor.nbytes(),
                 .slot = is_send ? &slot_of(rank_, peer, number) : &slot_of(peer, rank_, number)}));
    unfinished_.push_back(transfer);
    publish(*transfer);
  };
  // The receives come first, so that where both ends wait, each copies what it will use.
  for (const Message& message : receives) add(message, false);
  for (const Message& message : sends) add(message, true);
  drive(unfinished_, &Transfer::is_published, timeout);
  return [self = shared_from_this(), transfers, timeout] {
    self->drive(transfers, &Transfer::is_done, timeout);
    std::erase_if(self->unfinished_, [](const auto& transfer) { return transfer->is_done(); });
  };
}

}  // namespace meshtrain::parallel
