#include "parallel/launch/launch_environment.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <limits>

#include "diagnostics/error.h"
#include "io/hash.h"

namespace meshtrain::parallel {
namespace {

struct Launcher {
  const char* name;
  const char* rank;
  const char* world_size;
  const char* local_rank;
  const char* local_world_size;
};

constexpr Launcher kByTorchrun{kTorchrun, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"};
constexpr Launcher kByOpenMpi{"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                              "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"};
constexpr Launcher kByMpich{"mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID",
                            "MPI_LOCALNRANKS"};
constexpr Launcher kByFlux{"Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID",
                           "LOCAL_WORLD_SIZE"};
// PALS and PMIx keep the number of processes out of the environment, so the user gives it.
constexpr Launcher kByPals{"PALS", "PALS_RANKID", "WORLD_SIZE", "PALS_LOCAL_RANKID",
                           "PALS_LOCAL_SIZE"};
constexpr Launcher kByPmix{"PMIx", "PMIX_RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"};
constexpr const char* kKubeflow = "Kubeflow";

class Reader {
 public:
  explicit Reader(Variables variable) : variable_(std::move(variable)) {}

  [[nodiscard]] bool has(const char* name) const { return !variable_(name).empty(); }

  [[nodiscard]] bool shows(const Launcher& launcher) const {
    return has(launcher.rank) && has(launcher.world_size);
  }

  /// Returns the value of the first of these variables that is set.
  [[nodiscard]] std::string text(std::initializer_list<const char*> names) const {
    const auto* found = std::ranges::find_if(names, [&](const char* name) { return has(name); });
    return found == names.end() ? "" : variable_(*found);
  }

  [[nodiscard]] int number(const char* name, std::optional<int> fallback, int lowest,
                           int highest = std::numeric_limits<int>::max()) const {
    const std::string given = variable_(name);
    if (given.empty() && fallback) return *fallback;
    int value = 0;
    const char* end = given.c_str() + given.size();
    const auto [stop, error] = std::from_chars(given.c_str(), end, value);
    if (error != std::errc() || stop != end || value < lowest || value > highest) {
      throw InputError("the environment variable ", name, " is '", given,
                       "'; under a launcher it must be a number from ", lowest, " to ", highest);
    }
    return value;
  }

 private:
  Variables variable_;
};

/// `count` stands in for a variable that is missing.
LaunchEnvironment read_ranks(const Launcher& launcher, const Reader& reader,
                             std::optional<int> count = std::nullopt) {
  LaunchEnvironment launch{.launcher = launcher.name};
  launch.world_size = reader.number(launcher.world_size, count, 1);
  launch.rank = reader.number(launcher.rank, std::nullopt, 0, launch.world_size - 1);
  launch.local_rank = reader.number(launcher.local_rank, launch.rank, 0);
  launch.local_world_size = reader.number(launcher.local_world_size, launch.world_size, 1);
  launch.may_be_machine = launcher.local_rank == std::string("LOCAL_RANK") &&
                          !reader.has(launcher.local_rank) &&
                          !reader.has(launcher.local_world_size);
  return launch;
}

/// A pod gets torchrun's options as variables. Its RANK counts pods, and its WORLD_SIZE may not.
LaunchEnvironment read_kubeflow(const Reader& reader) {
  LaunchEnvironment launch{.launcher = kKubeflow};
  launch.world_size = reader.number("PET_NNODES", std::nullopt, 1);
  launch.rank = reader.number(reader.has("RANK") ? "RANK" : "PET_NODE_RANK",
                              launch.world_size == 1 ? std::optional(0) : std::nullopt, 0,
                              launch.world_size - 1);
  // The operator itself takes words such as "auto" for one process.
  if (const std::string count = reader.text({"PET_NPROC_PER_NODE"});
      !count.empty() && count[0] >= '0' && count[0] <= '9') {
    launch.ranks_to_start = reader.number("PET_NPROC_PER_NODE", std::nullopt, 1, 4096);
  }
  return launch;
}

/// Flux does not say how many tasks a machine has. It deals them out evenly, unless told otherwise.
LaunchEnvironment read_flux(const Reader& reader) {
  LaunchEnvironment launch = read_ranks(kByFlux, reader);
  const int machines = reader.number("FLUX_JOB_NNODES", 1, 1);
  launch.local_world_size = ((launch.world_size - 1) / machines) + 1;
  return launch;
}

LaunchEnvironment read_uncounted(const Launcher& launcher, const MasterChoice& master,
                                 const Reader& reader) {
  if (reader.has(launcher.world_size)) return read_ranks(launcher, reader);
  if (reader.has("PMI_SIZE")) return read_ranks(launcher, reader, reader.number("PMI_SIZE", 1, 1));
  if (!master.machines) {
    throw InputError(launcher.rank, " is set, so ", launcher.name,
                     " has started this process, but no variable says how many it has started. ",
                     "Set WORLD_SIZE to that number, or give --nnodes");
  }
  const int here = reader.number(launcher.local_world_size, 1, 1, 1 << 12);
  LaunchEnvironment launch = read_ranks(launcher, reader, *master.machines * here);
  launch.local_rank = reader.number(launcher.local_rank, 0, 0);
  launch.local_world_size = here;
  return launch;
}

/// A batch script, and the shell of salloc, also have a task's variables. Only srun numbers steps,
/// and Slurm's own have numbers just below 2^32. A container may have been handed no more than the
/// rank, the count and the master.
bool is_step_of_srun(const Reader& reader) {
  if (!reader.has("SLURM_PROCID")) return false;
  const std::string step = reader.text({"SLURM_STEP_ID", "SLURM_STEPID"});
  if (!step.empty()) return step.size() < 10 && step[0] != '-';
  return reader.has("SLURM_STEP_NUM_TASKS") ||
         (reader.has("SLURM_NTASKS") && reader.has("MASTER_ADDR") &&
          reader.text({"ENVIRONMENT"}) != "BATCH");
}

/// Reads a node's count of tasks from a list of Slurm's, such as "8(x3),4".
int tasks_on_node(std::string list, int node, int fallback) {
  const std::string entry = R"((\d{1,9})(?:\(x(\d{1,9})\))?)";
  for (auto found = first_match(list, entry); !found.empty(); found = first_match(list, entry)) {
    node -= found[2].empty() ? 1 : std::stoi(found[2]);
    if (node < 0) return std::max(1, std::stoi(found[1]));
    list.erase(0, list.find(found[0]) + found[0].size());
  }
  return fallback;
}

LaunchEnvironment read_srun(const Reader& reader) {
  const char* tasks = reader.has("SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS";
  LaunchEnvironment launch =
      read_ranks({"srun", "SLURM_PROCID", tasks, "SLURM_LOCALID", tasks}, reader);
  launch.local_world_size =
      tasks_on_node(reader.text({"SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"}),
                    reader.number("SLURM_NODEID", 0, 0), launch.world_size);
  return launch;
}

/// The innermost launcher counts: srun may start mpirun, and either may start torchrun. Flux and
/// srun also set variables of MPICH, PALS and PMIx, for the MPI libraries that they start.
std::optional<LaunchEnvironment> read_innermost(const MasterChoice& master, const Reader& reader) {
  const bool is_pod = reader.has("PET_NNODES") && !reader.has(kByTorchrun.local_rank);
  if (reader.shows(kByTorchrun))
    return is_pod ? read_kubeflow(reader) : read_ranks(kByTorchrun, reader);
  if (reader.shows(kByOpenMpi)) return read_ranks(kByOpenMpi, reader);
  if (reader.shows(kByMpich) && reader.has(kByMpich.local_rank))
    return read_ranks(kByMpich, reader);
  if (reader.shows(kByFlux)) return read_flux(reader);
  if (is_step_of_srun(reader)) return read_srun(reader);
  if (reader.has(kByPals.rank)) return read_uncounted(kByPals, master, reader);
  if (reader.shows(kByMpich)) return read_ranks(kByMpich, reader);
  const bool is_slurms_shell =
      reader.has("SLURM_PROCID") && reader.text({"PMIX_NAMESPACE"}).starts_with("slurm.");
  if (reader.has(kByPmix.rank) && !is_slurms_shell) return read_uncounted(kByPmix, master, reader);
  if (is_pod) return read_kubeflow(reader);
  return std::nullopt;
}

/// Returns the first host in a list of Slurm's, such as "gpu[03-05,9],cpu1".
std::string first_host(std::string list) {
  const std::string range = R"(\[(\d+)[^\]]*\])";
  for (auto found = first_match(list, range); !found.empty(); found = first_match(list, range))
    list = replaced(list, found[0], found[1]);
  return list.substr(0, list.find(','));
}

void find_master(LaunchEnvironment& launch, const MasterChoice& master, const Reader& reader) {
  const bool by_torchrun = launch.launcher == kTorchrun;
  std::string& address = launch.master_address = reader.text({"MASTER_ADDR", "PET_MASTER_ADDR"});
  // Where a launcher hosts the store, it alone knows where that is.
  const bool choose = !launch.launcher_hosts_store;
  if (choose && !master.address.empty()) address = master.address;
  if (address.empty() && !by_torchrun) {
    address = launch.local_world_size == launch.world_size && !launch.may_be_machine
                  ? "127.0.0.1"
                  : first_host(reader.text(
                        {"SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"}));
  }
  if (address.empty()) {
    throw InputError(
        "this is one of ", launch.world_size, " ranks that ", launch.launcher,
        "'s variables describe, so --master-addr or MASTER_ADDR must name the host of rank 0");
  }
  // Jobs that share a machine get different ports, all below those that the kernel hands out.
  const std::string job =
      reader.text({"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "FLUX_JOB_ID", "PALS_APID"}) +
      reader.text({"SLURM_JOB_ID"}) + reader.text({"SLURM_STEP_ID"});
  const int usual = job.empty() ? kUsualPort : 20000 + static_cast<int>(io::hash(job) % 9000);
  const char* port = reader.has("MASTER_PORT") ? "MASTER_PORT" : "PET_MASTER_PORT";
  launch.master_port = choose && master.port ? *master.port : reader.number(port, usual, 1, 65535);
}

}  // namespace

std::string process_variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

bool has_own_launcher() { return !process_variable(kReportVariable).empty(); }

pid_t launcher_process() {
  if (has_own_launcher()) return Reader(process_variable).number(kLauncherVariable, ::getppid(), 0);
  // Whoever starts a rank by hand sets RANK, and torchrun alone adds the id of its run.
  const bool by_hand = !process_variable(kByTorchrun.rank).empty() &&
                       process_variable("TORCHELASTIC_RUN_ID").empty();
  return by_hand ? 0 : ::getppid();
}

bool is_later_rank() {
  constexpr std::array kRanks{kByTorchrun.rank, kByOpenMpi.rank, kByMpich.rank, kByFlux.rank,
                              kByPals.rank,     kByPmix.rank,    "SLURM_PROCID"};
  return std::ranges::any_of(kRanks, [](const char* name) {
    return std::strtol(process_variable(name).c_str(), nullptr, 10) > 0;
  });
}

std::optional<LaunchEnvironment> LaunchEnvironment::read(const MasterChoice& master,
                                                         const Variables& variable) {
  const Reader reader(variable);
  std::optional<LaunchEnvironment> launch = read_innermost(master, reader);
  if (!launch) return std::nullopt;
  if (launch->launcher == kTorchrun) {
    launch->launcher_hosts_store = variable("TORCHELASTIC_USE_AGENT_STORE") == "True";
    launch->restart_count = reader.number("TORCHELASTIC_RESTART_COUNT", 0, 0);
  }
  if (launch->world_size > 1) find_master(*launch, master, reader);
  return launch;
}

}  // namespace meshtrain::parallel
