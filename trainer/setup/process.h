#pragma once

#include <c10/core/Device.h>

#include <functional>
#include <string>

namespace meshtrain::trainer {

/// The process that a rank runs in.
struct Process {
  c10::Device device;
  int ranks_on_this_machine;
  std::string version;
  std::function<int()> stop_signal;  ///< the number of one that has come, or 0
};

}  // namespace meshtrain::trainer
