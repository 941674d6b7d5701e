#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "device/stream.h"
#include "diagnostics/trace.h"
#include "parallel/comm/activity.h"
#include "parallel/comm/transport.h"

namespace meshtrain::parallel {

/// What a rank has done in a group. A group of one does nothing.
struct Traffic {
  // What one of `ranks` sends, by the least that an algorithm can do with.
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
  double seconds_waited = 0;
};

/// A handle on some ranks that communicate, on a stream of their own. Copies share it. It serves
/// one thread at a time. Tensors may have any shape but must be contiguous. A transport's failure
/// becomes a PeerError.
class Group {
 public:
  /// This rank alone.
  Group() : Group("self", 0, 1, nullptr, {}, {}, device::Streams::of(at::kCPU)) {}
  Group(const std::string& name, int rank, int size, std::unique_ptr<Transport> transport,
        Trace trace, Activity activity, const device::Streams& streams);

  [[nodiscard]] int rank() const { return state_->rank; }
  [[nodiscard]] int size() const { return state_->size; }
  [[nodiscard]] const Traffic& traffic() const { return state_->traffic; }

  [[nodiscard]] Wait all_gather(const at::Tensor& all, const at::Tensor& own) const;
  [[nodiscard]] Wait reduce_scatter(const at::Tensor& own, const at::Tensor& all) const;
  [[nodiscard]] Wait all_reduce(const at::Tensor& values) const;
  [[nodiscard]] Wait exchange(const std::vector<Message>& sends,
                              const std::vector<Message>& receives) const;

  /// Every rank's tensor, stacked along a new first dimension.
  [[nodiscard]] at::Tensor stack(const at::Tensor& own) const;
  /// Every rank's text.
  [[nodiscard]] std::vector<std::string> share(const std::string& own) const;
  void barrier() const;

 private:
  struct State {
    std::string name;
    int rank;
    int size;
    std::unique_ptr<Transport> transport;
    Trace trace;
    Activity activity;
    device::SideStream stream;
    Traffic traffic;
    int64_t collectives = 0;
  };

  [[nodiscard]] Operation next_collective(const char* name, const at::Tensor& own) const;
  Wait start(const Operation& operation, device::Accesses accesses,
             const std::function<Wait(Transport&)>& begin) const;

  std::shared_ptr<State> state_;
};

}  // namespace meshtrain::parallel
