#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "diagnostics/trace.h"
#include "parallel/comm/transport.h"

namespace meshtrain::parallel {

/// What a rank has done in a group. A group of one does nothing.
struct Traffic {
  int64_t all_gathers = 0;
  int64_t reduce_scatters = 0;
  int64_t all_reduces = 0;
  int64_t sends = 0;
  double seconds_waited = 0;
};

/// A handle on some ranks that communicate. Copies share it. It serves one thread at a time.
/// Tensors may have any shape but must be contiguous. A transport's failure becomes a PeerError.
class Group {
 public:
  /// This rank alone.
  Group() : Group("self", 0, 1, nullptr, {}) {}
  Group(std::string name, int rank, int size, std::unique_ptr<Transport> transport, Trace trace);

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
    Traffic traffic;
  };

  Wait start(const char* operation, const std::function<Wait(Transport&)>& begin) const;

  std::shared_ptr<State> state_;
};

}  // namespace meshtrain::parallel
