#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "io/file.h"

// Kineto writes a file for each process. These functions join the ranks' files into one, in which
// each rank is a process with its own tracks, and all times have one origin.
namespace meshtrain::trainer {

/// One rank's share of the joined file.
struct TracePart {
  std::string events;  ///< JSON objects with commas between them
  /// Whether it was too large, and so has only our own spans and the collectives.
  bool is_outline = false;
  bool has_gpu_kernels = false;  ///< Whether Kineto's file has any.
};

struct TracePlacement {
  int rank;
  std::chrono::nanoseconds origin;  ///< The time since 1970 that becomes 0.
  int64_t most_bytes;               ///< A larger part is cut down to its outline.
};

/// Throws a std::exception unless `kineto_json` is a whole trace.
TracePart trace_part(std::string_view kineto_json, const TracePlacement& placement);

/// Writes the parts' events in Chrome's trace event format, which Perfetto opens.
void write_trace(const io::Path& file, const std::vector<std::string>& parts,
                 std::chrono::nanoseconds origin);

}  // namespace meshtrain::trainer
