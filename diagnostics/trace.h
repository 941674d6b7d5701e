#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "diagnostics/text.h"

namespace meshtrain {

/// One rank's timeline, for one thread. Copies share it. It costs next to nothing while it is off.
class Trace {
  struct State;

 public:
  /// Work nests. Transfers overlap it and each other, so they get tracks of their own.
  enum class Kind : uint8_t { kWork, kTransfer };

  /// Lasts until its last copy is gone.
  using Span = std::shared_ptr<void>;

  Trace();

  template <class... Parts>
  [[nodiscard]] Span span(Kind kind, const char* category, const Parts&... name) const {
    return recording() ? open(kind, category, concat(name...)) : nullptr;
  }

  void start() const;
  /// Stops, and returns the events as a part for `trace_document`.
  [[nodiscard]] std::string finish(int rank) const;

 private:
  [[nodiscard]] bool recording() const;
  [[nodiscard]] Span open(Kind kind, const char* category, std::string name) const;

  std::shared_ptr<State> state_;
};

/// In Chrome's trace event format, which Perfetto opens.
std::string trace_document(const std::vector<std::string>& ranks);

}  // namespace meshtrain
