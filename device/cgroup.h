#pragma once

#include <filesystem>

namespace meshtrain::device {

/// What a container, Slurm or systemd allows a process: the least along its path of control groups
/// (version 2). Infinite where there is no limit.
struct CgroupLimits {
  /// `root` stands for "/".
  static CgroupLimits of_this_process(const std::filesystem::path& root = "/");

  double memory_bytes;
  double cores;  ///< how many cores' time
};

}  // namespace meshtrain::device
