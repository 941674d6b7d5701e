#pragma once

#include <cstdint>
#include <string>

#include "device/span.h"
#include "device/stream.h"
#include "parallel/comm/activity.h"

namespace meshtrain::parallel {

/// What a trace shows of one collective or transfer. Kineto's spans must nest, and operations in
/// flight overlap. So the launch and the wait are a span each, and a shared number joins them.
class Flight {
 public:
  /// The detail that has that number.
  static constexpr const char* kNumber = "flight";
  /// The category of the first span.
  static constexpr const char* kLaunch = "launch";

  /// `buffers` are those of the operation itself.
  [[nodiscard]] device::Span launch(const Operation& operation, const device::Accesses& buffers,
                                    const std::string& group, int group_size);
  [[nodiscard]] device::Span wait(const std::string& group) const;

 private:
  int64_t number_ = 0;  ///< It stays 0 if the launch is not traced.
};

}  // namespace meshtrain::parallel
