#pragma once

#include <sys/types.h>

#include <cerrno>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "tests/support/checks.h"

// Runs the meshtrain binary as a user does, from the project's root.
namespace meshtrain::test {

using Arguments = std::vector<std::string>;

Arguments operator+(Arguments first, const Arguments& second);
/// In front of the arguments, it runs examples/own_model in place of meshtrain.
Arguments own_model();
/// Splits at spaces.
Arguments words(const std::string& text);
/// `--nproc` and the degrees of a layout such as "fsdp=2,tp=2".
Arguments on_layout(const std::string& layout);

struct Result {
  int status;
  std::string out;
  std::string err;
};

/// Polls `happened`, and throws after two minutes.
void wait_until(const std::string& what, const std::function<bool()>& happened);

/// For a test that has to sit out one of the program's time limits. A short limit keeps the test
/// short, but a busy machine can overrun it, so a failed attempt is repeated with ten times as
/// much.
testing::AssertionResult with_time_limit(
    int seconds, const std::function<testing::AssertionResult(int seconds)>& attempt);

/// A port on loopback that the system gives to no other process while this object lives. A server
/// can still listen on it, since the socket here is bound with SO_REUSEADDR and does not listen.
class ReservedPort {
 public:
  ReservedPort();
  [[nodiscard]] int number() const { return number_; }

 private:
  io::Descriptor socket_;
  int number_ = 0;
};

/// A running program, which is killed when this object is destroyed.
class Program {
 public:
  explicit Program(Arguments arguments, int64_t file_size_limit = 0);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program();

  /// Waits until standard output has `text` that many times. Throws if the program ends first.
  void wait_for_output(const std::string& text, int times = 1) const;
  static void wait_for_file(const io::Path& path);
  /// Waits until a save has begun in the checkpoint folder. Returns the draft's name.
  static std::string wait_for_draft(const io::Path& folder);
  /// The process ids of its ranks, in the order of those.
  [[nodiscard]] std::vector<pid_t> ranks() const;
  /// The files that the program and its ranks have open or mapped.
  [[nodiscard]] std::set<std::string> files_in_use() const;
  void signal(int number) const;
  /// Also waits until the program has taken the signal, so that the next one counts separately.
  void deliver(int number) const;
  /// Also waits for the ranks to be gone.
  Result finish();

 private:
  TempFolder folder_;
  pid_t pid_;
};

Result run(const Arguments& arguments);
/// Kills it just before its Nth change to a folder, if it gets that far.
Result run_until_change(const Arguments& arguments, int number);
/// Of the calls of one kind on the paths that contain `part`, each process makes `skipped` as
/// usual, and the next `count` fail.
struct FileFault {
  static constexpr int kAlways = 1 << 30;

  std::string call;  ///< open, read, write, sync, lock, link, mkdir or rename
  std::string part;
  int error_number = EIO;
  int skipped = 0;
  int count = 1;
};
/// While it lives, the programs that are started meet the fault.
class FailingFiles {
 public:
  explicit FailingFiles(const FileFault& fault);
  FailingFiles(const FailingFiles&) = delete;
  FailingFiles& operator=(const FailingFiles&) = delete;
  ~FailingFiles();
};
/// While it lives, one rank of the programs that are started sleeps before each call of one kind on
/// the paths that contain `part`.
class SlowFiles {
 public:
  struct Delay {
    std::string call;
    std::string part;
    int rank = 0;
    int milliseconds = 0;
  };

  explicit SlowFiles(const Delay& delay);
  SlowFiles(const SlowFiles&) = delete;
  SlowFiles& operator=(const SlowFiles&) = delete;
  ~SlowFiles();
};
/// While it lives, the programs that are started put each file of that name into `elsewhere`, as a
/// machine does that has cached an old folder under the path, or has a folder of its own there.
class StaleNames {
 public:
  StaleNames(const std::string& name, const io::Path& elsewhere);
  StaleNames(const StaleNames&) = delete;
  StaleNames& operator=(const StaleNames&) = delete;
  ~StaleNames();
};
/// `run`, without the lines that note each injected fault.
Result run_without_notes(const Arguments& arguments);
/// Fails the test unless the fault happened.
Result run_with_fault(const Arguments& arguments, const FileFault& fault);
/// Fails the test unless it exits with 0.
Result succeed(const Arguments& arguments);
/// It exits with `status`, and prints one error, which has all of `parts`.
testing::AssertionResult ends_with_error(const Result& result, int status, const Arguments& parts);

using MetricsRow = std::map<std::string, double>;
using Metrics = std::vector<MetricsRow>;
/// From a dump folder or a file. Fields that hold text are left out.
Metrics read_metrics(const io::Path& path);
/// From `first_step` on: the same steps, learning rates, losses (absolute) and norms (relative).
void expect_same_run(const Metrics& actual, const Metrics& expected, double tolerance,
                     int first_step = 1);

/// Two checkpoints hold the same bits.
void expect_same_tensors(const io::Path& first, const io::Path& second);

/// A small model, with sizes that little divides, and some text, in a folder of their own.
class SmallRun : public testing::Test {
 protected:
  /// Flags for a run that goes on until it is stopped, and saves only then.
  static constexpr const char* kEndlessly =
      "--training.steps=1000000 --lr_scheduler.total_steps=1000000 --checkpoint.interval=1000000";

  SmallRun();
  /// `meshtrain train` into the dump folder `name`.
  [[nodiscard]] Arguments train(const std::string& name, const std::string& flags = "") const;
  [[nodiscard]] Metrics metrics(const std::string& name) const {
    return read_metrics(folder / name);
  }
  [[nodiscard]] io::Path step(const std::string& name, int number) const;
  /// The newest first.
  [[nodiscard]] std::vector<int64_t> saved_steps(const std::string& name) const;
  /// Puts a copy of one checkpoint into a new dump folder.
  void copy_step(const std::string& from, int number, const std::string& to) const;

  TempFolder folder;
};

/// The runs of tests/reference, which torchtitan and `transformers` logged.
class ReferenceRun : public SmallRun {
 protected:
  /// `run` is a folder of tests/reference.
  explicit ReferenceRun(const std::string& run = "tiny");
  /// `meshtrain train` of that run into the dump folder `name`.
  [[nodiscard]] Arguments reference(const std::string& name, const std::string& flags = "") const;
  /// What the peer logged.
  [[nodiscard]] Metrics published() const;

 private:
  io::Path stored_;
};

/// For tests on other projects' files, which may not be redistributed and so lie in ../shared. They
/// skip in a checkout without that folder.
class SharedFiles : public SmallRun {
 protected:
  void SetUp() override;
};

io::Path project_root();

}  // namespace meshtrain::test
