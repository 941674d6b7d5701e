#pragma once

#include <sys/types.h>

#include <functional>
#include <optional>
#include <string>

namespace meshtrain::parallel {

/// The master address and port from the command line, which override the environment.
struct MasterChoice {
  std::string address;
  std::optional<int> port;
  std::optional<int> machines;  ///< --nnodes, for a launcher that does not count its processes
};

/// An environment variable's value, or an empty string.
using Variables = std::function<std::string(const char*)>;
std::string process_variable(const char* name);

/// The rank, world size and rendezvous address that a launcher passes to a process.
struct LaunchEnvironment {
  /// Reads the variables of torchrun (which our launcher sets too), Kubeflow, Open MPI, MPICH,
  /// Flux, srun, PALS or PMIx. Returns nullopt if none of them started this process.
  static std::optional<LaunchEnvironment> read(const MasterChoice& master = {},
                                               const Variables& variable = process_variable);

  std::string launcher;
  int rank = 0;
  int world_size = 1;
  int local_rank = 0;
  int local_world_size = 1;
  std::string master_address;
  int master_port = 0;
  bool launcher_hosts_store = false;  ///< Otherwise rank 0 does.
  int restart_count = 0;
  /// Whether the variables may number machines and not ranks, as those of a pod do.
  bool may_be_machine = false;
  std::optional<int> ranks_to_start;  ///< on this machine, if the launcher asks for a number
};

/// Whether any launcher gives this process a rank above 0. Unlike `read`, it never throws.
bool is_later_rank();

/// Whether `launch_ranks` started this process.
bool has_own_launcher();

/// Returns the launcher that this rank descends from, or 0 if its parent may be the user's shell.
pid_t launcher_process();

/// Set by `launch_ranks`: the descriptor of a file in memory, to which a rank writes its error.
constexpr const char* kReportVariable = "MESHTRAIN_REPORT_FD";
/// Set for the ranks that we start: what `launcher_process` returns, and the prefix of their keys.
constexpr const char* kLauncherVariable = "MESHTRAIN_LAUNCHER_PID";
constexpr const char* kStorePrefixVariable = "MESHTRAIN_STORE_PREFIX";
constexpr const char* kTorchrun = "torchrun";
constexpr int kUsualPort = 29500;

}  // namespace meshtrain::parallel
