#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "device/stream.h"
#include "diagnostics/text.h"
#include "parallel/comm/activity.h"
#include "parallel/comm/ledger.h"
#include "parallel/comm/transport.h"

namespace meshtrain::parallel {

/// A rank's communication counters for one group. They stay zero in a group of one.
struct Traffic {
  // The bytes that each of `ranks` sends under a bandwidth-optimal algorithm.
  static int64_t of_gather_or_scatter(int64_t own_bytes, int64_t ranks) {
    return own_bytes * (ranks - 1);
  }
  static int64_t of_all_reduce(int64_t bytes, int64_t ranks) {
    return 2 * bytes * (ranks - 1) / ranks;
  }

  int64_t bytes_sent = 0;
  int64_t all_gathers = 0;
  int64_t reduce_scatters = 0;
  int64_t all_reduces = 0;
  int64_t bytes_exchanged = 0;  ///< the part of `bytes_sent` that went point to point
};

/// Work that goes with a collective onto its stream, such as a copy into or out of its buffer. It
/// must allocate nothing.
struct StreamWork {
  device::Accesses accesses;
  std::function<void()> run = [] {};
};

/// A process group with its own stream. Copies share it, and only one thread may use it at a time.
/// Tensors may have any shape but must be contiguous. A transport's failure becomes a PeerError.
class Group {
 public:
  /// Makes a group of this rank alone.
  Group() : Group("self", 0, 1, nullptr, {}, {}, device::Streams::of(at::kCPU)) {}
  Group(const std::string& name, int rank, int size, std::unique_ptr<Transport> transport,
        Activity activity, Ledger::Account account, const device::Streams& streams);

  [[nodiscard]] int rank() const { return state_->rank; }
  [[nodiscard]] int size() const { return state_->size; }
  [[nodiscard]] const Traffic& traffic() const { return state_->traffic; }
  /// Whether StreamWork runs beside the compute stream, and so costs it no time.
  [[nodiscard]] bool has_own_stream() const { return state_->concurrent; }
  void set_timeout(std::chrono::seconds timeout) const;

  [[nodiscard]] Wait all_gather(const at::Tensor& all, const at::Tensor& own,
                                const StreamWork& after = {}) const;
  [[nodiscard]] Wait reduce_scatter(const at::Tensor& own, const at::Tensor& all,
                                    const StreamWork& before = {},
                                    const StreamWork& after = {}) const;
  [[nodiscard]] Wait all_reduce(const at::Tensor& values) const;
  /// `name` is what traces and errors call the operation.
  [[nodiscard]] Wait exchange(const std::vector<Message>& sends,
                              const std::vector<Message>& receives,
                              const char* name = "transfer") const;
  /// Sends to the rank that is `distance` further round the ring, and receives from the one as far
  /// back.
  [[nodiscard]] Wait shift(const at::Tensor& outgoing, const at::Tensor& incoming,
                           int distance = 1) const;

  /// An all-to-all with uneven counts. Each list has some tensors for each rank, this one included,
  /// and those of two ranks are matched in order.
  [[nodiscard]] Wait all_to_all(std::vector<Message> sends, std::vector<Message> receives) const;

  /// All-gathers `own` along a new first dimension, and waits for the result.
  [[nodiscard]] at::Tensor stack(const at::Tensor& own) const;

  // These go along a tree, so a rank talks to three others however large the group.

  /// All-gathers the ranks' texts.
  [[nodiscard]] std::vector<std::string> share(const std::string& own) const;
  /// Gathers the ranks' texts on rank 0. The other ranks get an empty list.
  [[nodiscard]] std::vector<std::string> collect(const std::string& own) const;
  /// Returns rank 0's text on every rank.
  [[nodiscard]] std::string broadcast(std::string text) const;
  void barrier() const;

 private:
  struct State {
    std::string name;
    int rank;
    int size;
    std::unique_ptr<Transport> transport;
    Activity activity;
    Ledger::Account account;
    device::SideStream stream;
    c10::Device device;
    bool concurrent;
    Traffic traffic;
    int64_t collectives = 0;
  };

  [[nodiscard]] Operation next_collective(const char* name, const at::Tensor& own) const;
  Wait start(const Operation& operation, device::Accesses accesses,
             const std::function<Wait(Transport&)>& begin, const StreamWork& before = {},
             const StreamWork& after = {}) const;
  void send_text(const std::string& text, int to) const;
  [[nodiscard]] std::string receive_text(int from) const;
  /// On rank 0, all ranks' texts end to end, in no particular order.
  [[nodiscard]] std::string join_towards_root(std::string own) const;

  std::shared_ptr<State> state_;
};

}  // namespace meshtrain::parallel
