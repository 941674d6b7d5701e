// Signals, restarts, the store's address, other launchers' variables, and the command line.

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <thread>

#include "apps/train/commands.h"
#include "device/gpu.h"
#include "diagnostics/text.h"
#include "job/device_choice.h"
#include "parallel/launch/restarts.h"
#include "parallel/launch/store_socket.h"
#include "tests/support/program.h"

namespace meshtrain::test {
namespace {

/// Sets environment variables, given as "A=1 B=2", for as long as it lives.
class Variables {
 public:
  explicit Variables(const std::string& assignments) {
    for (const std::string& word : words(assignments)) {
      const std::string name = word.substr(0, word.find('='));
      const char* value = std::getenv(name.c_str());
      before_[name] = value == nullptr ? std::nullopt : std::optional<std::string>(value);
      ::setenv(name.c_str(), word.substr(name.size() + 1).c_str(), 1);
    }
  }
  Variables(const Variables&) = delete;
  Variables& operator=(const Variables&) = delete;
  ~Variables() {
    for (const auto& [name, value] : before_)
      value ? ::setenv(name.c_str(), value->c_str(), 1) : ::unsetenv(name.c_str());
  }

 private:
  std::map<std::string, std::optional<std::string>> before_;
};

Program start_with(const std::string& variables, const Arguments& arguments) {
  const Variables set(variables);
  return Program(arguments);
}

class Launchers : public SmallRun {
 protected:
  // The tests themselves may have been started under nohup.
  Launchers() { std::signal(SIGHUP, SIG_DFL); }

  [[nodiscard]] Arguments endless(const std::string& name, const std::string& flags = "") const {
    return train(
        name,
        "--training.steps=1000000 --lr_scheduler.total_steps=None --checkpoint.interval=1000000 "
        "--comm.train_timeout_seconds=1000 " +
            flags);
  }
  [[nodiscard]] Arguments machine(int index, const std::string& flags = "") const {
    return endless("run", concat("--nnodes 2 --node-rank ", index,
                                 " --master-addr 127.0.0.1 --master-port ", port, " ", flags));
  }
  void expect_last_step_saved(const std::string& name) const {
    EXPECT_EQ(saved_steps(name), std::vector{std::ssize(metrics(name))});
  }

  ReservedPort reserved;
  int port = reserved.number();
};

TEST_F(Launchers, AHangupAndTheSignalsOfSchedulersSaveAndStop) {
  for (const int signal : {SIGHUP, SIGUSR2, SIGXCPU}) {
    for (const char* flags : {"", "--nproc 2 --max-restarts 1"}) {
      const std::string name = concat("run-", signal, "-", words(flags).size());
      SCOPED_TRACE(name);
      Program program(endless(name, flags));
      program.wait_for_output("step: 2");
      program.signal(signal);
      EXPECT_EQ(program.finish().status, 128 + signal);
      expect_last_step_saved(name);
    }
  }
}

TEST_F(Launchers, UnderNohupAHangupStaysIgnored) {
  for (const char* ranks : {"1", "2"}) {
    std::signal(SIGHUP, SIG_IGN);
    Program program(endless(ranks, concat("--nproc ", ranks)));
    std::signal(SIGHUP, SIG_DFL);
    program.wait_for_output("step: 2");
    program.signal(SIGHUP);
    for (const pid_t rank : program.ranks()) ::kill(rank, SIGHUP);
    const auto logged = std::ranges::count(io::read_file(folder / ranks / "metrics.jsonl"), '\n');
    program.wait_for_output(concat("step: ", logged + 20, " "));
    program.signal(SIGTERM);
    EXPECT_EQ(program.finish().status, 128 + SIGTERM);
  }
}

TEST_F(Launchers, ASignalEndsTheWaitForRanksThatHaveNotCome) {
  Program program(machine(0, "--comm.init_timeout_seconds=1000"));
  wait_until("a rank to start", [&] { return !program.ranks().empty(); });
  std::this_thread::sleep_for(std::chrono::seconds(1));  // so that the rank is likely to be waiting
  program.signal(SIGTERM);
  EXPECT_EQ(program.finish().status, 128 + SIGTERM);
}

TEST_F(Launchers, ARestartPausesLongerEachTimeAndARecoveryStartsTheCountAfresh) {
  parallel::RestartCount count(8);
  std::vector<int64_t> pauses;
  while (const auto pause = count.after_failure(/*has_saved=*/false, 1e6))
    pauses.push_back(pause->count());
  EXPECT_EQ(pauses, (std::vector<int64_t>{1, 2, 4, 8, 16, 32, 32, 32}));
  EXPECT_FALSE(count.after_failure(/*has_saved=*/true, 1)) << "it saved, and failed at once";
  EXPECT_EQ(count.after_failure(/*has_saved=*/true, 60), std::chrono::seconds(1));
  EXPECT_EQ(count.number(), 1);
  EXPECT_FALSE(parallel::RestartCount(0).after_failure(/*has_saved=*/true, 60));
}

TEST_F(Launchers, ARunThatHasRecoveredIsRestartedAgain) {
  Program program(endless("run", "--checkpoint.interval=2 --max-restarts 1"));
  program.wait_for_output("saved ");
  ::kill(program.ranks().at(0), SIGKILL);
  program.wait_for_output("resumed from");
  const auto resumed = metrics("run").size();
  program.wait_for_output(concat("step: ", resumed + 6, " "));
  const pid_t rank = program.ranks().at(0);
  ::kill(rank, SIGSTOP);  // so that the attempt lasts, and takes no core
  std::this_thread::sleep_for(std::chrono::seconds(10));
  ::kill(rank, SIGKILL);
  program.wait_for_output("resumed from", 2);
  program.signal(SIGTERM);
  const Result result = program.finish();
  EXPECT_EQ(result.status, 128 + SIGTERM);
  EXPECT_NE(result.err.find("Restart 1 of 1, in 1 s"), result.err.rfind("Restart 1 of 1, in 1 s"));
}

TEST_F(Launchers, AMachineThatIsRelaunchedBeforeItIsMissedRejoins) {
  Program first(machine(0, "--checkpoint.interval=2 --max-restarts 1"));
  Program second(machine(1, "--checkpoint.interval=2"));
  first.wait_for_output("saved ");
  // A frozen rank 0 cannot open the next round before the relaunched machine has seen the old one.
  const pid_t survivor = first.ranks().at(0);
  ::kill(survivor, SIGSTOP);
  second.signal(SIGKILL);
  second.finish();
  Program again(machine(1, "--checkpoint.interval=2"));
  std::this_thread::sleep_for(std::chrono::seconds(2));
  ::kill(survivor, SIGCONT);
  first.wait_for_output("resumed from");
  again.signal(SIGTERM);
  EXPECT_EQ(again.finish().status, 128 + SIGTERM);
  EXPECT_EQ(first.finish().status, 128 + SIGTERM);
}

TEST_F(Launchers, AMachineThatReplacesASilentOneDoesNotWaitForTheTimeout) {
  const Program first(machine(0, "--checkpoint.interval=2 --max-restarts 1"));
  const Program second(machine(1, "--checkpoint.interval=2"));
  first.wait_for_output("saved ");
  ::kill(second.ranks().at(0), SIGSTOP);
  const Program again(machine(1, "--checkpoint.interval=2"));
  first.wait_for_output("resumed from");
  EXPECT_TRUE(contains(io::read_file(folder / "run/meshtrain.log"), {"rank 1", "Restart 1 of 1"}));
}

TEST_F(Launchers, ARelaunchedMachineWaitsForTheStoreThatReplacesItsOldOne) {
  Program first(machine(0, "--checkpoint.interval=2"));
  Program second(machine(1, "--checkpoint.interval=2"));
  first.wait_for_output("saved ");
  ::kill(first.ranks().at(0), SIGSTOP);
  second.signal(SIGKILL);
  second.finish();
  Program second_again(machine(1, "--checkpoint.interval=2"));
  std::this_thread::sleep_for(std::chrono::seconds(2));
  first.signal(SIGKILL);
  first.finish();
  const Program first_again(machine(0, "--checkpoint.interval=2"));
  first_again.wait_for_output("resumed from");
  first_again.signal(SIGTERM);
  EXPECT_EQ(second_again.finish().status, 128 + SIGTERM);
}

TEST_F(Launchers, ASecondMachineOfTheSameNumberIsRefusedAndTheRunGoesOn) {
  Program first(machine(0));
  const Program second(machine(1));
  first.wait_for_output("step: 2");
  EXPECT_TRUE(ends_with_error(run(machine(1)), 2, {"two processes", "are rank 1"}));
  first.signal(SIGTERM);
  EXPECT_EQ(first.finish().status, 128 + SIGTERM);
  expect_last_step_saved("run");
}

// To the resolver this is 127.0.0.2, and to a test of the text it is a host's name.
constexpr const char* kNameOfLoopback = "0x7f000002";

TEST_F(Launchers, TheStoreListensOnlyOnTheAddressThatWasGiven) {
  const parallel::StoreSocket socket(kNameOfLoopback, 0);
  sockaddr_in bound{};
  socklen_t length = sizeof(bound);
  ASSERT_EQ(::getsockname(socket.descriptor.get(), reinterpret_cast<sockaddr*>(&bound), &length),
            0);
  EXPECT_EQ(bound.sin_family, AF_INET);
  EXPECT_EQ(ntohl(bound.sin_addr.s_addr), 0x7f000002);
  // Binding sends nothing, and this range is reserved for examples.
  EXPECT_TRUE(refuses([] { parallel::StoreSocket("203.0.113.7", 0); },
                      {"--master-addr", "203.0.113.7", "no address of this machine"}));
}

TEST_F(Launchers, AMasterNameThatLeadsToLoopbackIsRefusedUnlessTheInterfaceIsNamed) {
  const Arguments command = train("run", concat("--nnodes 2 --node-rank 0 --master-port ", port,
                                                " --master-addr ", kNameOfLoopback));
  EXPECT_TRUE(ends_with_error(start_with("GLOO_SOCKET_IFNAME=", command).finish(), 2,
                              {"--master-addr", "127.0.0.2", "IP address"}));
  const Variables named("GLOO_SOCKET_IFNAME=lo");
  EXPECT_EQ(parallel::master_among_machines(kNameOfLoopback), "127.0.0.1");
}

TEST_F(Launchers, PodsAndTasksOfOtherLaunchersTrainOneRun) {
  succeed(train("one", "--nproc 4 --training.steps=2"));
  const std::string master = concat(" MASTER_ADDR=127.0.0.1 MASTER_PORT=", port);
  int runs = 0;
  for (const auto& [variables, flags] :
       {std::pair("WORLD_SIZE=2 RANK=", "--nproc 2"),
        {"WORLD_SIZE=4 PET_NNODES=2 PET_NPROC_PER_NODE=2 RANK=", ""},
        {"PALS_LOCAL_SIZE=1 PALS_LOCAL_RANKID=0 PALS_RANKID=", "--nproc 2 --nnodes 2"}}) {
    const std::string name = concat("run-", ++runs);
    const Arguments command = train(name, concat("--training.steps=2 ", flags));
    Program second = start_with(concat(variables, 1, master), command);
    const Result first = start_with(concat(variables, 0, master), command).finish();
    ASSERT_EQ(first.status, 0) << variables << ": " << first.err;
    EXPECT_EQ(second.finish().status, 0);
    EXPECT_TRUE(contains(first.out, {"fsdp=4"}));
    expect_same_run(metrics(name), metrics("one"), 0);
  }
  EXPECT_TRUE(ends_with_error(start_with("PMIX_RANK=0", train("alone")).finish(), 2,
                              {"PMIX_RANK", "WORLD_SIZE"}));
}

TEST_F(Launchers, AnUnusableGpuIsAFaultUnlessItIsHidden) {
  const io::Path driver = folder.write("nvidiactl", "");
  for (const char* none : {"", "-1", "NoDevFiles"}) {
    const Variables hidden(concat("CUDA_VISIBLE_DEVICES=", none));
    EXPECT_EQ(job::why_gpus_are_unusable(driver), "");
  }
  const Variables visible("CUDA_VISIBLE_DEVICES=0");
  EXPECT_EQ(job::why_gpus_are_unusable(folder / "no-driver"), "");
  if (device::gpu_count() > 0) GTEST_SKIP() << "this machine's GPU is usable";
  EXPECT_TRUE(contains(job::why_gpus_are_unusable(driver), {"NVIDIA driver", "--job.device=cpu"}));
}

TEST_F(Launchers, AnUnexpectedArgumentIsNeverEchoedWithItsValue) {
  for (const auto& [line, named] : {std::pair("train a.toml --password=hush", "--password"),
                                    {"train a.toml --password hush", "--password"},
                                    {"train a.toml --password --hush", "--password"},
                                    {"compare a b --password:hush", "--password"},
                                    {"inspect a -phush", "-p "},
                                    {"inspect a hush", "argument 3 "},
                                    {"--token=hush", "--token"},
                                    {"trian hush", "nearest command is train"}}) {
    const Result result = run(words(line));
    EXPECT_TRUE(ends_with_error(result, 2, {named, "not expected"})) << line;
    EXPECT_FALSE(contains(result.err, {"hush"})) << result.err;
  }
}

TEST_F(Launchers, AUrlIsNoPathForAnyArgument) {
  for (const char* line : {"compare a URL", "compare a b --html URL", "check --folder URL",
                           "inspect URL", "plan URL", "plan a.toml --calibrate URL", "train URL"}) {
    const Result result = run(words(replaced(line, "URL", "s3://me:hush@bucket/run")));
    EXPECT_TRUE(ends_with_error(result, 2, {"is a URL (s3://"})) << line;
    EXPECT_FALSE(contains(result.err, {"hush"})) << result.err;
  }
}

TEST_F(Launchers, WhatARetryMayMendExitsWithOne) {
  const std::error_code eio = std::make_error_code(std::errc::io_error);
  EXPECT_EQ(app::status_of(std::filesystem::filesystem_error("stat", eio)), 1);
  const io::Path log = folder.write("log.jsonl", R"({"step": 1, "loss": 2})");
  const FileFault fault{.call = "open", .part = "log.jsonl", .count = FileFault::kAlways};
  EXPECT_TRUE(ends_with_error(run_with_fault({"compare", log, log}, fault), 1, {"log.jsonl"}));
  const parallel::StoreSocket taken("127.0.0.1", port);
  EXPECT_TRUE(ends_with_error(run(machine(0)), 1, {"cannot listen on port"}));
}

}  // namespace
}  // namespace meshtrain::test
