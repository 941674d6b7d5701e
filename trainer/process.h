#pragma once

#include <c10/core/Device.h>

#include <functional>
#include <string>
#include <vector>

namespace meshtrain::trainer {

/// The process that a rank runs in.
struct Process {
  c10::Device device;
  int ranks_on_this_machine;
  std::string version;
  std::function<int()> stop_signal;  ///< Returns the number of a signal that has come, or 0.
  /// If this is set, it is called once the model and the optimizer have taken their memory.
  std::function<void()> check_memory_left;
  /// The planner's line on each pipeline stage, which the log shows when the run starts.
  std::vector<std::string> stage_lines;
  std::string commit;  ///< It is empty if it is not known.
  std::vector<std::string> command_line;
};

}  // namespace meshtrain::trainer
