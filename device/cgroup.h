#pragma once

#include <filesystem>

namespace meshtrain::device {

/// The memory and CPU limits that a container, Slurm or systemd puts on a process: the tightest
/// among its cgroup (v2) and that cgroup's ancestors. A value is infinite if there is no limit.
struct CgroupLimits {
  /// Reads the limits from the proc and sys folders under `root`.
  static CgroupLimits of_this_process(const std::filesystem::path& root = "/");

  double memory_bytes;
  double cores;  ///< the CPU quota, in cores
};

}  // namespace meshtrain::device
