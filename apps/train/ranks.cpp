#include "apps/train/ranks.h"

#include <csignal>
#include <iostream>
#include <mutex>

#include "apps/train/stop_signal.h"
#include "parallel/launch/launcher.h"
#include "parallel/launch/store_socket.h"
#include "parallel/launch/watch.h"
#include "trainer/hardware.h"

namespace meshtrain::app {
namespace {

parallel::Timeouts timeouts_of(const job::CommKeys& comm) {
  return {.connect = std::chrono::seconds(comm.init_timeout_seconds),
          .operation = std::chrono::seconds(comm.train_timeout_seconds)};
}

/// A refused command has not touched the run, which may be another's.
void note_error(const RankCommand& command, int status, const std::string& message) {
  if (command.note_failure && status != kRefused)
    command.note_failure("error: " + printable(message));
}

int launch(const LaunchOptions& options, const RankCommand& command, int count,
           const parallel::Machines& machines) {
  command.before_launch({.total = count * machines.count, .on_this_machine = count});
  const auto announce = [&](const parallel::Outcome& failure, int number,
                            std::chrono::seconds pause) {
    const std::string line = concat(failure.error, ". Restart ", number, " of ",
                                    options.max_restarts, ", in ", pause.count(), " s");
    Log::console(false).warn(line);
    if (command.note_failure) command.note_failure("warning: " + printable(line));
  };
  const parallel::Outcome outcome = parallel::launch_ranks(
      count, options.command_line, machines,
      {.most = options.max_restarts, .announce = announce, .saved_steps = command.saved_steps});
  if (!outcome.error.empty()) {
    note_error(command, outcome.status, outcome.error);
    print_error(outcome.error);
  }
  return outcome.status;
}

/// Ends a rank that has failed, or has heard that another has. Either thread may come first, and
/// the other then waits here for the end. It unwinds no further: operations may be in flight, which
/// closing its groups would wait for.
class RankExit {
 public:
  RankExit(const RankCommand& command, const parallel::LaunchEnvironment& launch)
      : command_(&command), speaks_for_run_(launch.rank == 0 && !parallel::has_own_launcher()) {}

  [[noreturn]] void on_verdict(const parallel::Verdict& verdict) {
    leaving_.lock();
    if (speaks_for_run_) note_error(*command_, verdict.status, verdict.cause);
    report_named(verdict.cause);
    exit_now(verdict.status);
  }

  [[noreturn]] void on_error(const std::exception& error, const parallel::LaunchEnvironment& launch,
                             parallel::Watch* watch) {
    const std::string prefix = launch.world_size == 1 ? "" : concat("rank ", launch.rank, ": ");
    const bool from_peer = dynamic_cast<const PeerError*>(&error) != nullptr;
    const bool store_lost = watch != nullptr && from_peer && !watch->inquire();
    leaving_.lock();
    if (speaks_for_run_) note_error(*command_, status_of(error), prefix + message_of(error));
    if (watch != nullptr && !from_peer) {
      const bool others_need_store =
          !launch.launcher_hosts_store || launch.local_world_size < launch.world_size;
      watch->announce({.status = status_of(error), .cause = prefix + message_of(error)},
                      /*linger=*/others_need_store && launch.rank < launch.local_world_size);
    }
    if (store_lost) {
      exit_now(
          report_error(PeerError(message_of(error), ". Rank 0 or its machine is stuck or gone, ",
                                 "since the run's store does not answer; see its log"),
                       prefix));
    }
    exit_now(report_error(error, prefix));
  }

 private:
  const RankCommand* command_;
  bool speaks_for_run_;
  std::mutex leaving_;
};

int run_rank(const RankCommand& command, const parallel::LaunchEnvironment& launch) {
  parallel::World world;
  RankExit leave(command, launch);
  std::unique_ptr<parallel::Watch> watch;
  try {
    const auto [compute, comm] = command.prepare(launch);
    const c10::Device device = trainer::take_device(compute, launch.local_rank);
    if (launch.world_size > 1) {
      const parallel::Timeouts timeouts = timeouts_of(comm);
      const parallel::Meeting meeting =
          parallel::meet(launch, timeouts, device,
                         comm.shared_memory ? parallel::LocalTransport::kSharedMemory
                                            : parallel::LocalTransport::kGloo);
      world = {launch.rank, launch.world_size, meeting.connect, device::Streams::of(device)};
      watch = std::make_unique<parallel::Watch>(
          meeting, world.activity(), timeouts.operation,
          [&](const parallel::Verdict& verdict) { leave.on_verdict(verdict); });
    }
    const int status = command.run(
        world,
        {.device = device, .ranks_on_this_machine = launch.local_world_size, .version = version()});
    // NCCL's groups can only be closed by all ranks in one order.
    if (device.is_cuda()) exit_now(status);
    return status;
  } catch (const std::exception& error) {
    leave.on_error(error, launch, watch.get());
  }
}

/// Returns the machines that the flags name. If another launcher has started ours on each machine,
/// its variables supply what the flags leave out.
parallel::Machines machines_of(const LaunchOptions& options,
                               const std::optional<parallel::LaunchEnvironment>& outer) {
  const int count = options.nnodes.value_or(outer ? outer->world_size : 1);
  if (count == 1 && options.node_rank.value_or(0) == 0) return {};
  const bool from_outer = outer && outer->world_size > 1;
  parallel::Machines machines{
      .count = count,
      .index = options.node_rank.value_or(from_outer ? outer->rank : -1),
      .master_address = from_outer ? outer->master_address : options.master.address,
      .master_port =
          from_outer ? outer->master_port : options.master.port.value_or(parallel::kUsualPort)};
  if (machines.index < 0 || machines.index >= count) {
    throw InputError("--nnodes is ", count,
                     ", so --node-rank must give this machine's number, from 0 to ", count - 1);
  }
  if (machines.master_address.empty()) {
    throw InputError("--nnodes is ", count,
                     ", so --master-addr must name the machine with --node-rank 0");
  }
  machines.master_address = parallel::master_among_machines(machines.master_address);
  return machines;
}

/// What the flags and the launcher's variables make of this process.
struct Role {
  std::optional<parallel::LaunchEnvironment> launched;
  std::optional<int> ranks_to_start;  ///< It is unset if the process is a rank itself.
};

Role role_of(const LaunchOptions& options) {
  parallel::MasterChoice master = options.master;
  master.machines = options.nnodes;
  const auto launched = parallel::LaunchEnvironment::read(master);
  const int count = options.nproc.value_or(launched ? launched->ranks_to_start.value_or(1) : 1);
  const bool wants_ranks =
      count > 1 || options.nnodes || options.node_rank || options.max_restarts > 0;
  const bool is_alone_here =
      !launched || launched->may_be_machine ||
      (launched->launcher != parallel::kTorchrun && launched->local_world_size == 1);
  if (wants_ranks && is_alone_here) return {.launched = launched, .ranks_to_start = count};
  if (!launched) return {};
  if (options.max_restarts > 0 && !parallel::has_own_launcher()) {
    throw InputError("--max-restarts is for ranks that meshtrain starts, but ", launched->launcher,
                     " has started these. Use that launcher's own restarts");
  }
  if (options.nproc && *options.nproc != launched->local_world_size) {
    throw InputError("--nproc is ", *options.nproc, ", but the variables of ", launched->launcher,
                     " say that it has started ", launched->local_world_size,
                     " ranks here. Drop --nproc");
  }
  return {.launched = launched};
}

}  // namespace

int run_on_ranks(const LaunchOptions& options, const RankCommand& command) {
  const auto [launched, count] = role_of(options);
  if (count) return launch(options, command, *count, machines_of(options, launched));
  return run_rank(command, launched.value_or(parallel::LaunchEnvironment()));
}

PlaceInCrew place_in_crew(const LaunchOptions& options) {
  const auto [launched, count] = role_of(options);
  parallel::CrewMember member{.launch = launched.value_or(parallel::LaunchEnvironment())};
  if (count) {
    const parallel::Machines machines = machines_of(options, launched);
    member = {.launch = {.rank = machines.index,
                         .world_size = machines.count,
                         .master_address = machines.master_address,
                         .master_port = machines.master_port},
              .slots = *count};
  }
  const bool takes_any_number =
      member.launch.world_size == 1 && member.slots == 1 && !options.nproc;
  if (takes_any_number) member.slots = kMostRanksOnAMachine;
  return {.member = member, .takes_any_number = takes_any_number};
}

int run_in_crew(const parallel::CrewMember& member, const CrewCommand& command) {
  // Ctrl-C also ends a `tee` that reads the log, and the other machines must still hear of it.
  std::signal(SIGPIPE, SIG_IGN);
  parallel::Crew crew(member, timeouts_of(command.comm), command.rank_command, command.output);
  if (!crew.leads()) return crew.serve(watch_for_stop(/*second_interrupt_kills=*/true));
  int status = 0;
  try {
    status = command.lead(crew);
  } catch (const std::exception& error) {
    status = report_error(error);
  }
  // A launcher may end this process as soon as another member exits with a failure.
  std::cout.flush();
  crew.dismiss(status);
  return status;
}

}  // namespace meshtrain::app
