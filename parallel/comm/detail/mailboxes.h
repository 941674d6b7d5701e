#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <vector>

#include "parallel/comm/detail/shared_segment.h"

namespace meshtrain::parallel {

/// Sends and receives among the ranks of one machine, matched by order.
///
/// Only addresses go through the shared segment. Once both ends have posted theirs, whichever waits
/// first copies the tensor, straight from one process to the other. So a message is copied once,
/// needs no helper thread, and never waits for a rank that has posted it and gone on to compute.
class Mailboxes : public std::enable_shared_from_this<Mailboxes> {
 public:
  /// The room that a group of that size takes in the segment.
  static size_t bytes_for(int ranks);

  /// A waiting rank polls for `spin` before it sleeps.
  Mailboxes(std::shared_ptr<SharedSegment> segment, size_t offset, int rank, int size,
            std::chrono::microseconds spin);
  Mailboxes(const Mailboxes&) = delete;
  Mailboxes& operator=(const Mailboxes&) = delete;
  ~Mailboxes();

  /// One thread at a time may post or wait. This blocks only while more than `kSlots` messages to
  /// or from one rank are unmatched.
  Wait post(const std::vector<Message>& sends, const std::vector<Message>& receives, int tag,
            std::chrono::seconds timeout);

  static constexpr uint32_t kSlots = 128;

 private:
  struct Slot;
  struct Doorbell;
  struct Transfer;
  using Transfers = std::vector<std::shared_ptr<Transfer>>;

  [[nodiscard]] Doorbell& doorbell_of(int rank) const;
  [[nodiscard]] Slot& slot_of(int from, int to, uint64_t number) const;
  void ring(int rank) const;
  void publish(Transfer& transfer) const;
  void copy_if_ready(const Transfer& transfer) const;
  /// Works on the transfers until each `is_ready`.
  void drive(const Transfers& transfers, bool (Transfer::*is_ready)() const,
             std::chrono::seconds timeout);
  /// Returns false if the doorbell still had that count after a tenth of a second.
  [[nodiscard]] bool await_ring(uint32_t rings) const;

  std::shared_ptr<SharedSegment> segment_;
  char* base_;
  int rank_;
  int size_;
  std::chrono::microseconds spin_;
  std::vector<uint64_t> sent_;      ///< to each rank so far
  std::vector<uint64_t> received_;  ///< from each
  Transfers unfinished_;            ///< in the order of posting
};

}  // namespace meshtrain::parallel
