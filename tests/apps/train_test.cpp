#include <sched.h>

#include <nlohmann/json.hpp>
#include <regex>
#include <set>

#include "device/cpu.h"
#include "diagnostics/text.h"
#include "tests/support/program.h"

namespace meshtrain::test {
namespace {

class Train : public SmallRun {};

TEST_F(Train, LogsTheLineAndTheMetrics) {
  const Result result =
      succeed(train("run", "--nproc 2 --metrics.log_freq=5 --metrics.peak_flops=1e11"));
  EXPECT_TRUE(std::regex_search(
      result.out,
      std::regex(
          R"(\nstep: 5  loss: \d\.\d{4}  grad_norm: \d+\.\d{4}  memory: \d+\.\d\dGiB\(\d+\.\d\d%\)  wps: [\d,]+)"
          R"(  tflops: \d+\.\d\d  mfu: \d+\.\d\d%  progress: 41%  left: \d+s  lr: 0\.0024\n)")))
      << result.out;
  EXPECT_EQ(result.err, "");
  std::vector<double> steps;
  for (const MetricsRow& row : metrics("run")) {
    steps.push_back(row.at("step"));
    constexpr double kParameters = (2 * ((37 * 160) + (3 * 37 * 53) + (2 * 37))) + 37 + (263 * 37);
    constexpr double kFlopsPerToken = (6 * kParameters) + (12 * 2 * 60 * 24);
    EXPECT_EQ(row.at("tokens_seen"), row.at("step") * 12 * 24);
    EXPECT_NEAR(row.at("wps") * row.at("step_seconds") * 2, 12 * 24, 1e-6);
    EXPECT_NEAR(row.at("tflops") * 1e12 / row.at("wps"), kFlopsPerToken, 1e-3);
    EXPECT_NEAR(row.at("mfu"), row.at("tflops") * 1000, 1e-9);
    EXPECT_GT(row.at("memory_gib"), 0);
    EXPECT_GT(row.at("comm_wait_seconds"), 0);
    EXPECT_GT(row.at("data_wait_seconds"), 0);
  }
  EXPECT_EQ(steps, (std::vector<double>{1, 5, 10, 12}));
}

TEST_F(Train, TheResolvedConfigRepeatsTheRunAndAnotherSeedDoesNot) {
  succeed(train("first", "--debug.seed=3") + on_layout("tp=2"));
  const Arguments again{"train", folder / "first/config.toml", "--nproc=2", "--job.dump_folder"};
  succeed(again + Arguments{folder / "second"});
  expect_same_run(metrics("second"), metrics("first"), 0);
  succeed(again + Arguments{folder / "third", "--debug.seed=4"});
  EXPECT_NE(metrics("third").at(0).at("loss"), metrics("first").at(0).at("loss"));
}

TEST_F(Train, AConfigInTheDumpFolderIsNotLost) {
  const std::string written = io::read_file(folder / "config.toml");
  EXPECT_TRUE(contains(succeed(train(".", "--training.steps=1")).err, {"config.original.toml"}));
  EXPECT_EQ(succeed(train(".", "--training.steps=2")).err, "");
  EXPECT_EQ(io::read_file(folder / "config.original.toml"), written);
}

TEST_F(Train, RefusesBadInputOnceBeforeAnyRankStarts) {
  const auto refused = [&](const std::string& flags, const Arguments& parts) {
    const Result result = run(train("run", "--nproc 3 " + flags));
    EXPECT_EQ(result.err.find("rank 0"), std::string::npos);
    return ends_with_error(result, 2, parts);
  };
  EXPECT_TRUE(refused("--training.stpes=3", {"training.steps"}));
  EXPECT_TRUE(refused("--parallelism.tensor_parallel_degree=2",
                      {"tensor_parallel_degree = 2", "--nproc 2"}));
  EXPECT_TRUE(
      refused("--training.dataset_path=absent.txt", {"training.dataset_path", "absent.txt"}));
  EXPECT_TRUE(refused("--checkpoint.initial_load_path=absent", {"initial_load_path", "absent"}));
  EXPECT_TRUE(refused("--model.tokenizer_path=absent", {"tokenizer_path", "absent"}));
  EXPECT_TRUE(refused("--job.device=cuda", {"job.device"}));
  EXPECT_TRUE(refused("--model.dim=1000000 --model.ffn_hidden_dim=1000000", {"GiB"}));
  EXPECT_TRUE(refused("--frobnicate", {"--frobnicate"}));
  EXPECT_FALSE(std::filesystem::exists(folder / "run"));
  EXPECT_TRUE(ends_with_error(run({"train", "absent.toml"}), 2, {"absent.toml"}));
}

TEST_F(Train, WarnsOnceOfATorchtitanKeyThatAsksForSomething) {
  const Result result = succeed(
      train("run", "--nproc 2 --training.steps=1 --compile.enable --metrics.no_enable_wandb"));
  EXPECT_TRUE(contains(result.err, {"warning: ", "compile.enable"}));
  EXPECT_EQ(std::ranges::count(result.err, '\n'), 1);
}

TEST_F(Train, RanksDivideTheCoresUnlessTheyOutnumberThem) {
  const size_t cores = device::allowed_cores().size();
  if (cores < 2) GTEST_SKIP() << "there is one core";
  const auto affinities = [&](int ranks) {
    const Program program(
        train(concat("on-", ranks), concat(kEndlessly, " --checkpoint.no_enable --nproc ", ranks)));
    program.wait_for_output("step: 1");
    std::vector<cpu_set_t> sets;
    for (const pid_t rank : program.ranks())
      sched_getaffinity(rank, sizeof(cpu_set_t), &sets.emplace_back());
    return sets;
  };
  const std::vector<cpu_set_t> two = affinities(2);
  cpu_set_t both;
  CPU_AND(&both, &two.at(0), &two.at(1));
  EXPECT_EQ(CPU_COUNT(&both), 0);
  EXPECT_EQ(CPU_COUNT(&two.at(1)), cores / 2);
  if (cores >= 4) return;
  for (const cpu_set_t& set : affinities(4)) EXPECT_EQ(CPU_COUNT(&set), cores);
}

// The runtime reads its settings once, so anything that started it before `main` would undo ours.
TEST_F(Train, WaitingThreadsSoonSleepAndDoNotYield) {
  for (const char* name : {"OMP_WAIT_POLICY", "KMP_BLOCKTIME", "KMP_USE_YIELD"}) ::unsetenv(name);
  ::setenv("KMP_SETTINGS", "1", 1);
  const std::string shown = run({"--version"}).err;
  ::unsetenv("KMP_SETTINGS");
  if (shown.empty()) GTEST_SKIP() << "this OpenMP is not LLVM's";
  EXPECT_TRUE(contains(shown.substr(shown.find("Effective settings")),
                       {"KMP_BLOCKTIME=100us", "KMP_USE_YIELD=2"}));
}

TEST_F(Train, GenerateContinuesThePromptAndFollowsItsSeed) {
  succeed(train("run"));
  const auto sample = [&](const std::string& flags) {
    return succeed(Arguments{"generate", folder / "run", "--prompt", "12 squared",
                             "--max-new-tokens=30"} +
                   words(flags))
        .out;
  };
  EXPECT_TRUE(sample("--seed 1").starts_with("12 squared"));
  EXPECT_EQ(sample("--seed 1"), sample("--seed 1"));
  EXPECT_NE(sample("--seed 1"), sample("--seed 2"));
  EXPECT_EQ(sample("--seed 1 --temperature 0"), sample("--seed 2 --top-p 0"));
  EXPECT_TRUE(
      ends_with_error(run({"generate", folder / "run", "--prompt-ids=1,263"}), 2, {"id 263"}));
  EXPECT_TRUE(ends_with_error(run({"generate", folder / "absent"}), 2, {"absent"}));
}

}  // namespace
}  // namespace meshtrain::test
