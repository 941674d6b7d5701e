#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "device/stream.h"

namespace meshtrain::test {

/// Streams that run all at once, as the CPU's do, and write down what a GPU's would have to order.
/// While it lives, each ATen operator, allocation and free of this thread counts as the compute
/// stream's. Our tuned kernels pass ATen by, so it puts the references in their place.
class StreamChecker {
 public:
  /// As in "compute waits for tp".
  using WaitName = std::string;

  StreamChecker();
  StreamChecker(const StreamChecker&) = delete;
  StreamChecker& operator=(const StreamChecker&) = delete;
  ~StreamChecker();

  [[nodiscard]] device::Streams streams() const;
  /// Lets the streams pass the times that they have recorded. Reading one before that throws.
  void synchronize() const;
  /// Each wait so far, in order.
  [[nodiscard]] std::vector<WaitName> waits() const;
  /// The first two accesses to the same memory that no event orders, of which one writes or frees,
  /// had the waits been left out for whose numbers `left_out` is true. Empty if there are none.
  [[nodiscard]] std::string first_race(const std::function<bool(size_t)>& left_out = {}) const;

  class History;

 private:
  struct Hooks;
  std::shared_ptr<History> history_;
  std::unique_ptr<Hooks> hooks_;
};

}  // namespace meshtrain::test
