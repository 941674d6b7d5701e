#pragma once

#include <optional>
#include <string>

namespace meshtrain::parallel {

/// What a launcher tells a rank, in torchrun's variables.
struct LaunchEnvironment {
  /// Nothing if no launcher started this process.
  static std::optional<LaunchEnvironment> read();

  int rank = 0;
  int world_size = 1;
  int local_rank = 0;
  int local_world_size = 1;
  std::string master_address;
  int master_port = 0;
  bool launcher_hosts_store = false;  ///< Otherwise rank 0 does.
  int restart_count = 0;
};

}  // namespace meshtrain::parallel
