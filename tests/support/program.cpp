#include "tests/support/program.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <bit>
#include <csignal>
#include <fstream>
#include <iterator>
#include <nlohmann/json.hpp>
#include <thread>

#include "checkpoint/folder.h"
#include "checkpoint/reader.h"
#include "diagnostics/error.h"
#include "diagnostics/stopwatch.h"

namespace meshtrain::test {
namespace {

namespace fs = std::filesystem;

int rank_of(pid_t process) {
  std::ifstream environment(concat("/proc/", process, "/environ"));
  for (std::string entry; std::getline(environment, entry, '\0');) {
    if (entry.starts_with("RANK=")) return std::stoi(entry.substr(entry.find('=') + 1));
  }
  return -1;
}

constexpr const char* kFaultNote = "injected a failed ";

Result without_notes(Result result) {
  std::string& err = result.err;
  for (size_t at = err.find(kFaultNote); at != std::string::npos; at = err.find(kFaultNote, at)) {
    err.erase(at, err.find('\n', at) + 1 - at);
  }
  return result;
}

/// Makes a Hugging Face folder from tensors.txt. `write_weights` in reference_run.py made the same
/// bits for the peers. Every value is exact in bfloat16.
void write_weights(const io::Path& stored, const io::Path& folder) {
  nlohmann::json header;
  std::vector<uint16_t> values;
  std::minstd_rand engine(1);
  std::istringstream lines(io::read_file(stored / "tensors.txt"));
  for (std::string name, sizes; lines >> name && std::getline(lines, sizes);) {
    std::vector<int64_t> shape;
    int64_t count = 1;
    for (const std::string& size : words(sizes)) count *= shape.emplace_back(std::stoll(size));
    header[name] = {{"dtype", "BF16"},
                    {"shape", shape},
                    {"data_offsets", {2 * values.size(), 2 * (values.size() + count)}}};
    const bool is_norm = name.ends_with("norm.weight");
    for (int64_t i = 0; i < count; ++i) {
      const float value = is_norm ? 1 + ((static_cast<float>(engine() % 33) - 16) / 128)
                                  : (static_cast<float>(engine() % 257) - 128) / 1024;
      values.push_back(std::bit_cast<uint32_t>(value) >> 16);
    }
  }
  const std::string text = header.dump();
  io::make_folder(folder);
  std::ofstream(folder / "model.safetensors", std::ios::binary)
      << bytes_of<uint64_t>({text.size()}) << text << bytes_of(values);
  fs::copy(stored / "config.json", folder);
}

constexpr const char* kSmallRun = R"(
[model]
dim = 37
n_layers = 2
n_heads = 6
n_kv_heads = 2
head_dim = 10
ffn_hidden_dim = 53
vocab_size = 263
[training]
seq_len = 24
local_batch_size = 1
global_batch_size = 12
steps = 12
mixed_precision_param = "float32"
[optimizer]
lr = 3e-3
[lr_scheduler]
warmup_steps = 2
total_steps = 12
[checkpoint]
enable = true
interval = 4
[metrics]
log_freq = 1
)";

}  // namespace

io::Path project_root() { return MESHTRAIN_SOURCE_DIR; }

Arguments own_model() { return {MESHTRAIN_OWN_MODEL}; }

Arguments operator+(Arguments first, const Arguments& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Arguments words(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>{stream}, {}};
}

Arguments on_layout(const std::string& layout) {
  std::map<std::string, int> degrees{{"pp", 1}, {"ddp", 1}, {"fsdp", 1}, {"cp", 1},
                                     {"tp", 1}, {"ep", 1},  {"etp", 1}};
  std::istringstream axes(layout);
  for (std::string axis, degree; std::getline(axes, axis, '=') && std::getline(axes, degree, ',');)
    degrees.at(axis) = std::stoi(degree);
  const int ranks =
      degrees["pp"] * degrees["ddp"] * degrees["fsdp"] * degrees["cp"] * degrees["tp"];
  return words(concat("--nproc ", ranks, " --parallelism.pipeline_parallel_degree=", degrees["pp"],
                      " --parallelism.data_parallel_replicate_degree=", degrees["ddp"],
                      " --parallelism.context_parallel_degree=", degrees["cp"],
                      " --parallelism.tensor_parallel_degree=", degrees["tp"],
                      " --parallelism.expert_parallel_degree=", degrees["ep"],
                      " --parallelism.expert_tensor_parallel_degree=", degrees["etp"]));
}

void wait_until(const std::string& what, const std::function<bool()>& happened) {
  constexpr double kTimeoutSeconds = 120;
  for (const Stopwatch stopwatch; !happened();) {
    if (stopwatch.seconds() > kTimeoutSeconds) throw Error("timed out waiting for ", what);
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

testing::AssertionResult with_time_limit(
    int seconds, const std::function<testing::AssertionResult(int seconds)>& attempt) {
  try {
    const testing::AssertionResult first = attempt(seconds);
    if (first) return first;
    throw Error(first.message());
  } catch (const Error& error) {
    std::cout << "With a limit of " << seconds << " s: " << error.what() << "\n";
  }
  return attempt(10 * seconds);
}

ReservedPort::ReservedPort() : socket_(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof(address);
  const int yes = 1;
  if (::setsockopt(socket_.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes)) != 0 ||
      ::bind(socket_.get(), generic, length) != 0 ||
      ::getsockname(socket_.get(), generic, &length) != 0) {
    throw Error("cannot reserve a port");
  }
  number_ = ntohs(address.sin_port);
}

Program::Program(Arguments arguments, int64_t file_size_limit) {
  const char* other = std::getenv("MESHTRAIN_TEST_PROGRAM");
  if (arguments.empty() || arguments.front() != own_model().front()) {
    arguments.insert(arguments.begin(), other == nullptr ? MESHTRAIN_PROGRAM : other);
  }
  std::vector<char*> argv(arguments.size() + 1, nullptr);
  std::ranges::transform(arguments, argv.begin(), [](std::string& word) { return word.data(); });
  const io::Descriptor out(::creat((folder_ / "out").c_str(), 0600));
  const io::Descriptor err(::creat((folder_ / "err").c_str(), 0600));
  ::setenv("MESHTRAIN_CACHE", folder_.path().c_str(), 1);  // tests leave nothing in the user's
  // Most tests start more ranks than a machine has GPUs.
  if (std::getenv("MESHTRAIN_TEST_GPU") == nullptr) ::setenv("CUDA_VISIBLE_DEVICES", "", 1);
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);  // ranks that lose their launcher come to us
  pid_ = ::fork();
  if (pid_ < 0) throw Error("cannot start a process");
  if (pid_ > 0) return;
  const rlimit limit{.rlim_cur = static_cast<rlim_t>(file_size_limit), .rlim_max = RLIM_INFINITY};
  if (file_size_limit > 0) ::setrlimit(RLIMIT_FSIZE, &limit);
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  ::setpgid(0, 0);
  ::dup2(out.get(), STDOUT_FILENO);
  ::dup2(err.get(), STDERR_FILENO);
  if (::chdir(MESHTRAIN_SOURCE_DIR) == 0) ::execv(argv[0], argv.data());
  ::_exit(127);
}

Program::~Program() {
  signal(SIGKILL);
  while (pid_ > 0 && ::waitpid(-pid_, nullptr, 0) > 0) {
  }
}

void Program::wait_for_output(const std::string& text, int times) const {
  wait_until(text, [&] {
    siginfo_t ended{};
    ::waitid(P_PID, pid_, &ended, WEXITED | WNOHANG | WNOWAIT);
    const std::string out = io::read_file(folder_ / "out");
    int found = 0;
    for (size_t at = out.find(text); at != std::string::npos; at = out.find(text, at + 1)) ++found;
    if (found < times && ended.si_pid != 0)
      throw Error("the program ended before '", text, "': ", io::read_file(folder_ / "err"));
    return found >= times;
  });
}

void Program::wait_for_file(const io::Path& path) {
  wait_until(path, [&] { return fs::exists(path); });
}

std::string Program::wait_for_draft(const io::Path& folder) {
  std::string name;
  wait_until("a draft", [&] {
    return std::ranges::any_of(fs::directory_iterator(folder),
                               [&](const fs::directory_entry& entry) {
                                 return (name = entry.path().filename()).starts_with(".draft");
                               });
  });
  return name;
}

std::vector<pid_t> Program::ranks() const {
  std::vector<pid_t> children;
  for (const fs::directory_entry& entry : fs::directory_iterator("/proc")) {
    std::ifstream stat(entry.path() / "stat");
    pid_t pid = 0;
    pid_t parent = 0;
    std::string skipped;
    if (stat >> pid >> skipped >> skipped >> parent && parent == pid_) children.push_back(pid);
  }
  std::ranges::sort(children, {}, rank_of);
  return children;
}

std::set<std::string> Program::files_in_use() const {
  std::set<std::string> files;
  std::vector<pid_t> processes = ranks();
  processes.push_back(pid_);
  for (const pid_t process : processes) {
    std::error_code closed;
    for (const auto& entry : fs::directory_iterator(concat("/proc/", process, "/fd"), closed))
      files.insert(fs::read_symlink(entry, closed));
    std::ifstream maps(concat("/proc/", process, "/maps"));
    for (std::string line; std::getline(maps, line);)
      files.insert(line.substr(std::min(line.find('/'), line.size())));
  }
  files.erase("");
  return files;
}

void Program::signal(int number) const {
  if (pid_ > 0) ::kill(pid_, number);
}

void Program::deliver(int number) const {
  signal(number);
  wait_until("the signal to be taken", [&] {
    std::ifstream status(concat("/proc/", pid_, "/status"));
    uint64_t pending = 0;
    for (std::string word; status >> word;) {
      if (word == "ShdPnd:") status >> std::hex >> pending;
    }
    return (pending & (uint64_t{1} << (number - 1))) == 0;
  });
}

Result Program::finish() {
  int status = 0;
  wait_until("meshtrain to end", [&] { return ::waitpid(pid_, &status, WNOHANG) == pid_; });
  const pid_t group = std::exchange(pid_, 0);
  wait_until("the ranks to end", [&] { return ::waitpid(-group, nullptr, WNOHANG) < 0; });
  return {.status = WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status),
          .out = io::read_file(folder_ / "out"),
          .err = io::read_file(folder_ / "err")};
}

Result run(const Arguments& arguments) { return Program(arguments).finish(); }

Result run_until_change(const Arguments& arguments, int number) {
  ::setenv("LD_PRELOAD", MESHTRAIN_KILL_AT, 1);
  ::setenv("MESHTRAIN_TEST_KILL_AT", std::to_string(number).c_str(), 1);
  Program program(arguments);
  ::unsetenv("LD_PRELOAD");
  ::unsetenv("MESHTRAIN_TEST_KILL_AT");
  return program.finish();
}

FailingFiles::FailingFiles(const FileFault& fault) {
  const std::string setting = concat(fault.call, " ", fault.error_number, " ", fault.skipped, " ",
                                     fault.count, " ", fault.part);
  ::setenv("LD_PRELOAD", MESHTRAIN_KILL_AT, 1);
  ::setenv("MESHTRAIN_TEST_FAIL", setting.c_str(), 1);
}

FailingFiles::~FailingFiles() {
  ::unsetenv("LD_PRELOAD");
  ::unsetenv("MESHTRAIN_TEST_FAIL");
}

SlowFiles::SlowFiles(const Delay& delay) {
  const std::string setting =
      concat(delay.call, " ", delay.rank, " ", delay.milliseconds, " ", delay.part);
  ::setenv("LD_PRELOAD", MESHTRAIN_KILL_AT, 1);
  ::setenv("MESHTRAIN_TEST_SLOW", setting.c_str(), 1);
}

SlowFiles::~SlowFiles() {
  ::unsetenv("LD_PRELOAD");
  ::unsetenv("MESHTRAIN_TEST_SLOW");
}

StaleNames::StaleNames(const std::string& name, const io::Path& elsewhere) {
  ::setenv("LD_PRELOAD", MESHTRAIN_KILL_AT, 1);
  ::setenv("MESHTRAIN_TEST_STALE", (elsewhere / name).c_str(), 1);
}

StaleNames::~StaleNames() {
  ::unsetenv("LD_PRELOAD");
  ::unsetenv("MESHTRAIN_TEST_STALE");
}

Result run_without_notes(const Arguments& arguments) { return without_notes(run(arguments)); }

Result run_with_fault(const Arguments& arguments, const FileFault& fault) {
  const FailingFiles failing(fault);
  const Result result = run(arguments);
  if (result.err.find(kFaultNote) == std::string::npos) {
    throw Error("no ", fault.call, " of ", fault.part, " was made: ", result.err);
  }
  return without_notes(result);
}

Result succeed(const Arguments& arguments) {
  Result result = run(arguments);
  if (result.status != 0)
    throw Error(join(arguments, " "), " gave ", result.status, ": ", result.err);
  return result;
}

testing::AssertionResult ends_with_error(const Result& result, int status, const Arguments& parts) {
  const size_t first = result.err.find("error: ");
  if (result.status != status || first == std::string::npos ||
      result.err.find('\n', first) + 1 != result.err.size()) {
    return testing::AssertionFailure() << "it exited with " << result.status << ": " << result.err;
  }
  return contains(result.err, parts);
}

Metrics read_metrics(const io::Path& path) {
  std::istringstream lines(io::read_file(fs::is_directory(path) ? path / "metrics.jsonl" : path));
  Metrics rows;
  for (std::string line; std::getline(lines, line);) {
    const auto object = nlohmann::json::parse(line);
    MetricsRow& row = rows.emplace_back();
    for (const auto& [key, value] : object.items()) {
      if (!value.is_string()) row[key] = value.is_null() ? NAN : value.get<double>();
    }
  }
  return rows;
}

void expect_same_run(const Metrics& actual, const Metrics& expected, double tolerance,
                     int first_step) {
  ASSERT_EQ(actual.size() + first_step - 1, expected.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    const MetricsRow& wanted = expected[i + first_step - 1];
    SCOPED_TRACE(concat("step ", wanted.at("step")));
    EXPECT_EQ(actual[i].at("step"), wanted.at("step"));
    // A peer's reference may list no rates.
    if (wanted.contains("lr")) {
      EXPECT_DOUBLE_EQ(actual[i].at("lr"), wanted.at("lr"));
    }
    EXPECT_NEAR(actual[i].at("loss"), wanted.at("loss"), tolerance);
    EXPECT_NEAR(actual[i].at("grad_norm") / wanted.at("grad_norm"), 1, tolerance);
  }
}

void expect_same_tensors(const io::Path& first, const io::Path& second) {
  checkpoint::Reader ours(first);
  checkpoint::Reader theirs(second);
  EXPECT_EQ(ours.manifest().run.tokens_seen, theirs.manifest().run.tokens_seen);
  ASSERT_EQ(ours.manifest().tensors.size(), theirs.manifest().tensors.size());
  for (const auto& [name, tensor] : ours.manifest().tensors) {
    EXPECT_TRUE(identical(ours.read_whole(name), theirs.read_whole(name))) << name;
  }
}

SmallRun::SmallRun() {
  // 71 samples, so that the run crosses the ends of two epochs.
  std::string text;
  for (int i = 0; text.size() < 1705; ++i) text += concat(i, " squared is ", i * i, ". ");
  text.resize(1705);
  io::replace_file(folder / "text.txt", text);
  io::replace_file(folder / "config.toml", kSmallRun);
}

Arguments SmallRun::train(const std::string& name, const std::string& flags) const {
  return Arguments{"train",
                   folder / "config.toml",
                   "--training.dataset_path",
                   folder / "text.txt",
                   "--job.dump_folder",
                   folder / name} +
         words(flags);
}

io::Path SmallRun::step(const std::string& name, int number) const {
  return folder / name / "checkpoint" / concat("step-", number);
}

std::vector<int64_t> SmallRun::saved_steps(const std::string& name) const {
  return checkpoint::CheckpointFolder(folder / name / "checkpoint").steps();
}

void SmallRun::copy_step(const std::string& from, int number, const std::string& to) const {
  io::make_folder(step(to, number));
  fs::copy(step(from, number), step(to, number));
}

ReferenceRun::ReferenceRun(const std::string& run)
    : stored_(project_root() / "tests/reference" / run) {
  write_weights(run == "muon" ? stored_ / "../tiny" : stored_, folder / "weights");
}

Arguments ReferenceRun::reference(const std::string& name, const std::string& flags) const {
  return Arguments{"train",       stored_ / "config.toml",          "--job.dump_folder",
                   folder / name, "--checkpoint.initial_load_path", folder / "weights"} +
         words(flags);
}

Metrics ReferenceRun::published() const { return read_metrics(stored_ / "losses.jsonl"); }

void SharedFiles::SetUp() {
  if (!fs::exists(project_root() / "../shared/reference"))
    GTEST_SKIP() << "this test needs ../shared";
}

}  // namespace meshtrain::test
