#include "parallel/launch/detail/rank_processes.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <ctime>
#include <map>

#include "diagnostics/error.h"
#include "io/file.h"
#include "parallel/launch/launch_environment.h"
#include "parallel/launch/stop_signals.h"

namespace meshtrain::parallel {
namespace {

/// How long to wait, after a rank reports a lost peer, for that peer to report the root cause.
constexpr std::chrono::seconds kGrace{2};

std::vector<char*> as_pointers(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1, nullptr);
  std::ranges::transform(strings, pointers.begin(), [](std::string& text) { return text.data(); });
  return pointers;
}

std::vector<std::string> environment_with(const std::map<std::string, std::string>& variables) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (!variables.contains(text.substr(0, text.find('=')))) entries.push_back(text);
  }
  for (const auto& [name, value] : variables) entries.push_back(concat(name, "=", value));
  return entries;
}

std::map<std::string, std::string> variables_of(const RankShare& share, int index, int report) {
  std::map<std::string, std::string> variables{
      {"RANK", concat(share.first_rank + index)},
      {"WORLD_SIZE", concat(share.world_size)},
      {"LOCAL_RANK", concat(share.first_local_rank + index)},
      {"LOCAL_WORLD_SIZE", concat(share.local_world_size)},
      {"MASTER_ADDR", share.master_address},
      {"MASTER_PORT", concat(share.master_port)},
      {"TORCHELASTIC_USE_AGENT_STORE", "True"},
      {"TORCHELASTIC_RESTART_COUNT", concat(share.restart)},
      {kReportVariable, concat(report)},
      {kStorePrefixVariable, share.store_prefix},
      {kLauncherVariable, concat(share.launcher.value_or(::getpid()))},
  };
  if (share.stays_on_loopback) {
    variables["GLOO_SOCKET_IFNAME"] = "";
    if (process_variable("NCCL_SOCKET_IFNAME").empty()) variables["NCCL_SOCKET_IFNAME"] = "lo";
  }
  return variables;
}

}  // namespace

/// A running rank. It is killed when this goes out of scope.
class RankProcesses::Child {
 public:
  Child(const RankShare& share, int index, std::vector<std::string> arguments, const sigset_t& mask)
      : rank_(share.first_rank + index), report_(::memfd_create("meshtrain-report", MFD_CLOEXEC)) {
    std::vector<std::string> environment =
        environment_with(variables_of(share, index, report_.get()));
    const std::vector<char*> argv = as_pointers(arguments);
    const std::vector<char*> envp = as_pointers(environment);
    // By its path, so that `ps` shows the program's name.
    const std::string program = std::filesystem::read_symlink("/proc/self/exe");
    const pid_t launcher = ::getpid();
    pid_ = ::fork();
    if (pid_ < 0) throw Error("cannot start rank ", rank_, ": ", std::strerror(errno));
    if (pid_ > 0) return;
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    ::fcntl(report_.get(), F_SETFD, 0);
    if (share.prints_to_standard_error) ::dup2(STDERR_FILENO, STDOUT_FILENO);
    pthread_sigmask(SIG_SETMASK, &mask, nullptr);
    if (::getppid() == launcher) ::execve(program.c_str(), argv.data(), envp.data());
    ::_exit(127);
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    signal(SIGKILL);
    if (pid_ > 0) ::waitpid(pid_, nullptr, 0);
  }

  /// Reaps the rank if it has exited. Returns nullopt before that, and on later calls.
  std::optional<RanksEnd> poll() {
    int status = 0;
    if (pid_ <= 0 || ::waitpid(pid_, &status, WNOHANG) <= 0) return std::nullopt;
    pid_ = 0;
    if (WIFSIGNALED(status)) return killed_by(WTERMSIG(status));
    const int code = WEXITSTATUS(status);
    std::string report(std::max<off_t>(0, ::lseek(report_.get(), 0, SEEK_END)), '\0');
    if (!report.empty() && ::pread(report_.get(), report.data(), report.size(), 0) > 0) {
      const auto blame = static_cast<Blame>(report[0]);
      const std::string prefix = blame == Blame::kNamed ? "" : concat("rank ", rank_, ": ");
      return RanksEnd{.outcome = {.status = code,
                                  .error = prefix + report.substr(1),
                                  .is_orderly = blame == Blame::kOwn},
                      .blame = blame};
    }
    const bool orderly = code == 0 || code > 128;
    return RanksEnd{
        .outcome = {.status = code,
                    .error = orderly ? "" : concat("rank ", rank_, " exited with ", code)}};
  }

  void signal(int number) const {
    if (pid_ > 0) ::kill(pid_, number);
  }

  [[nodiscard]] std::chrono::nanoseconds processor_time() const {
    clockid_t clock{};
    timespec time{};
    if (pid_ > 0 && ::clock_getcpuclockid(pid_, &clock) == 0) ::clock_gettime(clock, &time);
    return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
  }

 private:
  [[nodiscard]] RanksEnd killed_by(int number) const {
    // A rank that is asked to stop before it has set up its handlers dies of the request.
    const bool requested = std::ranges::count(stop_signals(), number) > 0;
    return {
        .outcome = {.status = requested ? 128 + number : 1,
                    .error = concat("rank ", rank_, " was killed by signal ", number, " (",
                                    strsignal(number), ")",
                                    number == SIGKILL ? "; it may have run out of memory" : "")}};
  }

  int rank_;
  io::Descriptor report_;
  pid_t pid_ = 0;
};

RankProcesses::RankProcesses(const RankShare& share, const std::vector<std::string>& arguments,
                             const sigset_t& mask)
    : running_(share.count) {
  children_.reserve(share.count);
  for (int index = 0; index < share.count; ++index)
    children_.push_back(std::make_unique<Child>(share, index, arguments, mask));
}

RankProcesses::~RankProcesses() = default;

std::optional<RanksEnd> RankProcesses::poll() {
  for (const auto& child : children_) {
    std::optional<RanksEnd> end = child->poll();
    if (!end) continue;
    --running_;
    const bool failed = !end->outcome.error.empty();
    if (failed && end->blame != Blame::kPeer) return end;
    if (end_.outcome.error.empty() && end->outcome.status != 0) end_ = *end;
    if (failed) expect_failure();
  }
  if (running_ > 0 && std::chrono::steady_clock::now() < deadline_) return std::nullopt;
  if (running_ > 0 && end_.outcome.status == 0) end_.outcome.status = 1;
  return end_;
}

void RankProcesses::signal(int number) const {
  for (const auto& child : children_) child->signal(number);
}

void RankProcesses::expect_failure() {
  deadline_ = std::min(deadline_, std::chrono::steady_clock::now() + kGrace);
}

std::chrono::nanoseconds RankProcesses::processor_time() const {
  std::chrono::nanoseconds total{};
  for (const auto& child : children_) total += child->processor_time();
  return total;
}

}  // namespace meshtrain::parallel
