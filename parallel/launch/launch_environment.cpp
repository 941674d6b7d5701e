#include "parallel/launch/launch_environment.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <limits>
#include <regex>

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

// The innermost first: srun may start mpirun, and either may start torchrun.
constexpr Launcher kLaunchers[] = {
    {kTorchrun, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
    {"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {"mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
};

class Reader {
 public:
  explicit Reader(Variables variable) : variable_(std::move(variable)) {}

  [[nodiscard]] bool has(const char* name) const { return !variable_(name).empty(); }

  /// The first of these that is set.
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

LaunchEnvironment read_ranks(const Launcher& launcher, const Reader& reader) {
  LaunchEnvironment launch{.launcher = launcher.name};
  launch.world_size = reader.number(launcher.world_size, std::nullopt, 1);
  launch.rank = reader.number(launcher.rank, std::nullopt, 0, launch.world_size - 1);
  launch.local_rank = reader.number(launcher.local_rank, launch.rank, 0);
  launch.local_world_size = reader.number(launcher.local_world_size, launch.world_size, 1);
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

/// From a list such as "8(x3),4".
int tasks_on_node(const std::string& list, int node, int fallback) {
  const std::regex entry(R"((\d{1,9})(?:\(x(\d{1,9})\))?)");
  for (std::sregex_iterator found(list.begin(), list.end(), entry), end; found != end; ++found) {
    node -= (*found)[2].matched ? std::stoi((*found)[2]) : 1;
    if (node < 0) return std::max(1, std::stoi((*found)[1]));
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

/// From a list such as "gpu[03-05,9],cpu1".
std::string first_host(const std::string& list) {
  const std::string plain = std::regex_replace(list, std::regex(R"(\[(\d+)[^\]]*\])"), "$1");
  return plain.substr(0, plain.find(','));
}

void find_master(LaunchEnvironment& launch, const MasterChoice& master, const Reader& reader) {
  const bool by_torchrun = launch.launcher == kTorchrun;
  std::string& address = launch.master_address = reader.text({"MASTER_ADDR"});
  // Where a launcher hosts the store, it alone knows where that is.
  const bool choose = !launch.launcher_hosts_store;
  if (choose && !master.address.empty()) address = master.address;
  if (address.empty() && !by_torchrun) {
    address = launch.local_world_size == launch.world_size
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
  const std::string job = reader.text({"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}) +
                          reader.text({"SLURM_JOB_ID"}) + reader.text({"SLURM_STEP_ID"});
  const int usual = job.empty() ? kUsualPort : 20000 + static_cast<int>(io::hash(job) % 9000);
  launch.master_port =
      choose && master.port ? *master.port : reader.number("MASTER_PORT", usual, 1, 65535);
}

}  // namespace

std::string process_variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

bool has_own_launcher() { return !process_variable(kReportVariable).empty(); }

bool is_later_rank() {
  const auto is_positive = [](const char* name) {
    return std::strtol(process_variable(name).c_str(), nullptr, 10) > 0;
  };
  return std::ranges::any_of(kLaunchers, is_positive, &Launcher::rank) ||
         is_positive("SLURM_PROCID");
}

std::optional<LaunchEnvironment> LaunchEnvironment::read(const MasterChoice& master,
                                                         const Variables& variable) {
  const Reader reader(variable);
  const auto* launcher = std::ranges::find_if(kLaunchers, [&](const Launcher& one) {
    // srun sets PMI_RANK too, but not the local counts that MPICH gives.
    const bool is_sruns = one.name == std::string("mpiexec") && !reader.has(one.local_rank) &&
                          is_step_of_srun(reader);
    return reader.has(one.rank) && reader.has(one.world_size) && !is_sruns;
  });
  if (launcher == std::end(kLaunchers) && !is_step_of_srun(reader)) return std::nullopt;
  LaunchEnvironment launch =
      launcher == std::end(kLaunchers) ? read_srun(reader) : read_ranks(*launcher, reader);
  if (launch.launcher == kTorchrun) {
    launch.launcher_hosts_store = variable("TORCHELASTIC_USE_AGENT_STORE") == "True";
    launch.restart_count = reader.number("TORCHELASTIC_RESTART_COUNT", 0, 0);
  }
  if (launch.world_size > 1) find_master(launch, master, reader);
  return launch;
}

}  // namespace meshtrain::parallel
