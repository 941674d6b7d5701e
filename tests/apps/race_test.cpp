#include <csignal>
#include <nlohmann/json.hpp>

#include "apps/train/race/lineup.h"
#include "diagnostics/text.h"
#include "tests/support/program.h"

namespace meshtrain::test {
namespace {

using app::LayoutOption;
using Json = nlohmann::json;

TEST(LayoutOption, TakesKeysWithCommasAndQuotes) {
  const LayoutOption option = LayoutOption::parse(
      R"(pp=2, job.description="a, b",optimizer.groups=[{match = "x,\"]", frozen = true}],TP=2,)"
      R"(--training.local-batch-size=8,training.text_field=it's,model.flavor='c,d')");
  EXPECT_EQ(option.layout.describe(), "pp=2,tp=2");
  Arguments keys;
  for (const auto& [key, value] : option.keys) keys.push_back(concat(key, " ", value));
  EXPECT_EQ(keys, Arguments({R"(job.description "a, b")",
                             R"(optimizer.groups [{match = "x,\"]", frozen = true}])",
                             "training.local_batch_size 8", "training.text_field it's",
                             "model.flavor c,d"}));
  for (const char* text :
       {"", ",pp=2", "job.description=x", "pp=2,job.description", "pp=2,job.description=\"x",
        "pp=2,optimizer.groups=[{", "pp=2,a.b=1,a.b=2", "pp=2,job.dump_folder=x", "pp=2,../a.b=1",
        "pp=2,parallelism.tensor_parallel_degree=2"}) {
    EXPECT_THROW(LayoutOption::parse(text), InputError) << text;
  }
}

TEST(LayoutOption, NamesOneFolderOfItsOwn) {
  EXPECT_EQ(LayoutOption::parse("tp=2,training.local_batch_size=8,pp=2").folder_name(),
            "pp=2,tp=2,training.local_batch_size=8");
  std::string many_keys;
  for (int key = 0; key < 30; ++key) many_keys += concat("section.key", key, "=1,");
  std::set<std::string> names;
  for (const std::string& keys : Arguments{"a.b=../../x", "a.b=../../y", "a.b=http://u:secret@h",
                                           many_keys + "a.b=1", many_keys + "a.b=2"}) {
    const std::string name = LayoutOption::parse("fsdp=1," + keys).folder_name();
    EXPECT_TRUE(io::is_plain_name(name) && name.size() < 250) << name;
    EXPECT_FALSE(contains(name, {"secret"}));
    EXPECT_TRUE(names.insert(name).second) << name;
  }
}

TEST(Shortlist, TimesEachSetOfAxesBeforeItsVariants) {
  const auto shortlist = [](const std::vector<std::pair<std::string, double>>& speeds) {
    std::vector<planner::Estimate> ranking;
    for (const auto& [layout, speed] : speeds) {
      ranking.emplace_back().spec.mesh.layout = job::Layout::parse(layout);
      ranking.back().tokens_per_second = speed;
    }
    std::vector<std::string> names;
    for (const auto& one : app::shortlist_of(ranking))
      names.push_back(one.spec.mesh.layout.describe());
    return join(names, " ");
  };
  EXPECT_EQ(shortlist({{"ddp=8,fsdp=2", 100},
                       {"ddp=4,fsdp=4", 99},
                       {"ddp=2,fsdp=8", 98},
                       {"fsdp=16", 97},
                       {"fsdp=8,tp=2", 70},
                       {"pp=16", 20}}),
            "ddp=8,fsdp=2 ddp=4,fsdp=4 fsdp=16 fsdp=8,tp=2");
  EXPECT_EQ(shortlist({{"fsdp=2", 100}, {"tp=2", 20}, {"pp=2", 10}}), "fsdp=2 tp=2");
}

class Race : public SmallRun {
 protected:
  /// The keys that keep one layout running until it is stopped.
  static constexpr const char* kEndlessKeys =
      ",training.steps=1000000,lr_scheduler.total_steps=1000000";

  [[nodiscard]] Arguments race(const std::string& flags) const {
    Arguments command = train("race", "--json " + flags);
    command[0] = "compare";
    return command;
  }
  [[nodiscard]] job::Config config_of(const std::string& layout) const {
    return job::load_config(folder / "race" / layout / "config.toml");
  }
  void wait_for_steps_of(const std::string& layout) const {
    const io::Path file = folder / "race" / layout / "metrics.jsonl";
    wait_until("a step of " + layout,
               [&] { return io::path_exists(file) && std::filesystem::file_size(file) > 0; });
  }
  /// Returns each run's cause of failure, which is empty if it has none.
  static Arguments failures_in(const Result& result) {
    const Json report = Json::parse(result.out);
    Arguments causes;
    for (const Json& run : report.at("runs"))
      causes.push_back(run.at("failure").is_null() ? "" : run.at("failure").get<std::string>());
    return causes;
  }
};

TEST_F(Race, GivesEachLayoutItsBatchUnlessThatIsSet) {
  const std::string pinned =
      "pp=2,training.local_batch_size=1,parallelism.pipeline_parallel_schedule=GPipe";
  const Result result =
      succeed(race("--training.steps=4 --layout fsdp=2 --layout pp=2 --layout " + pinned));
  const job::Config pipeline = config_of("pp=2");
  EXPECT_GE(pipeline.mesh.local_batch_size / pipeline.mesh.micro_batch(), 2);
  EXPECT_EQ(pipeline.data.global_batch_size, 12);
  EXPECT_EQ(config_of("fsdp=2").mesh.recompute, job::Recompute::kNone);
  EXPECT_EQ(config_of(pinned).mesh.local_batch_size, 1);
  EXPECT_EQ(config_of(pinned).mesh.pipeline_parallel_schedule, parallel::ScheduleKind::kGPipe);
  EXPECT_TRUE(contains(result.err, {pinned + " has 1 micro-batch for a pipeline of 2"}));
  const Json report = Json::parse(result.out);
  const Json& runs = report.at("runs");
  for (const Json& run : runs) EXPECT_GT(run.at("estimated_job_wps"), 0);
  const auto best = std::ranges::max_element(
      runs, {}, [](const Json& run) { return run.at("job_wps").get<double>(); });
  EXPECT_EQ(report.at("fastest"), best->at("run"));
}

TEST_F(Race, AnUnsetGlobalBatchSuitsEveryLayoutsLocalOne) {
  succeed(
      race("--training.steps=1 --training.global_batch_size=-1 --activation_checkpoint.mode=full "
           "--layout fsdp=2 --layout fsdp=1,training.local_batch_size=3"));
  EXPECT_EQ(config_of("fsdp=2").data.global_batch_size, 6);
  EXPECT_EQ(config_of("fsdp=2").mesh.recompute, job::Recompute::kFull);
  EXPECT_EQ(config_of("one-rank,training.local_batch_size=3").data.global_batch_size, 6);
}

TEST_F(Race, TakesTrainsBatchOnItsRanksAndPrintsFlagsThatNeedOnlyTheFile) {
  io::replace_file(folder / "config.toml", io::read_file(folder / "config.toml") +
                                               "[profiling]\nenable_profiling = true\n");
  const Result result =
      succeed(race("--training.steps=1 --training.global_batch_size=-1 --layout pp=2 "
                   "--activation_checkpoint.mode=full"));
  const job::Config raced = config_of("pp=2");
  EXPECT_EQ(raced.data.global_batch_size,
            2 * job::load_config(folder / "config.toml").mesh.local_batch_size);
  EXPECT_GE(raced.mesh.local_batch_size / raced.mesh.micro_batch(), 2);
  EXPECT_FALSE(raced.profiling.enable_profiling);
  const std::string flags = Json::parse(result.out).at("runs").at(0).at("flags");
  EXPECT_TRUE(contains(flags, {"--activation_checkpoint.mode=full", "pipeline_parallel_degree=2"}));
  EXPECT_FALSE(contains(flags, {"training.steps"}));
}

TEST_F(Race, KeepsTheBatchAndTheSeedOfTheCheckpointThatItStartsFrom) {
  succeed(train("first", "--training.steps=6 --training.global_batch_size=6 --debug.seed=5"));
  succeed(race("--training.steps=6 --training.global_batch_size=-1 --layout fsdp=2 "
               "--checkpoint.no_initial_load_model_only --checkpoint.initial_load_path") +
          Arguments{step("first", 4)});
  EXPECT_EQ(config_of("fsdp=2").data.global_batch_size, 6);
  expect_same_run(metrics("race/fsdp=2"), metrics("first"), 1e-4, 5);
}

TEST_F(Race, AKeyThatChangesTrainingMakesAnAblation) {
  const Result result =
      run(race("--training.steps=3 --layout fsdp=1 --layout fsdp=1,optimizer.lr=0.03"));
  EXPECT_EQ(result.status, 1) << result.err;
  const Json report = Json::parse(result.out);
  EXPECT_EQ(report.at("ranked_by"), "loss");
  EXPECT_TRUE(report.at("differing_keys").contains("optimizer.lr"));
}

TEST_F(Race, AKilledRankCostsOnlyItsOwnLayout) {
  const std::string doomed = concat("tp=2", kEndlessKeys);
  Program program(
      race("--training.steps=3 --layout fsdp=1 --layout " + doomed + " --layout fsdp=2"));
  wait_for_steps_of(doomed);
  ::kill(program.ranks().at(1), SIGKILL);
  const Result result = program.finish();
  EXPECT_EQ(result.status, 3) << result.err;
  const Arguments causes = failures_in(result);
  EXPECT_EQ(causes.at(0) + causes.at(2), "");
  EXPECT_TRUE(contains(causes.at(1), {"rank 1 was killed by signal 9"}));
  EXPECT_EQ(Json::parse(result.out).at("runs").at(2).at("common_steps"), 3);
}

TEST_F(Race, AHangOrAStoppedRankCostsOnlyItsOwnLayout) {
  const std::string hangs = concat("one-rank", kEndlessKeys);
  const std::string stops = hangs + "-2";
  const std::string endless = concat(" --layout fsdp=1", kEndlessKeys);
  EXPECT_TRUE(with_time_limit(1, [&](int seconds) {
    std::filesystem::remove_all(folder / "race");
    Program program(race(concat("--training.steps=1 --comm.train_timeout_seconds=", seconds,
                                endless, endless, " --layout fsdp=1")));
    wait_for_steps_of(hangs);
    ::kill(program.ranks().at(0), SIGSTOP);
    wait_for_steps_of(stops);
    ::kill(program.ranks().at(0), SIGTERM);
    const Result result = program.finish();
    const Arguments causes = failures_in(result);
    return testing::AssertionResult(
               result.status == 3 && contains(causes.at(0), {"rank 0 hangs"}) &&
               contains(causes.at(1), {"stopped by signal 15"}) && causes.at(2).empty())
           << result.out;
  }));
}

TEST_F(Race, ALoneRankHangsAlthoughItsOtherThreadsRun) {
  const SlowFiles stuck({.call = "write", .part = "one-rank/metrics", .milliseconds = 200'000});
  const Result result = run(race("--comm.train_timeout_seconds=2 --layout fsdp=1"));
  EXPECT_EQ(result.status, 3) << result.err;
  EXPECT_TRUE(contains(failures_in(result).at(0), {"rank 0 hangs"}));
}

TEST_F(Race, WhatDoesNotFitGetsARowAndNeverAnEarlierRacesMetrics) {
  succeed(race("--training.steps=2 --layout fsdp=1 --layout fsdp=2"));
  std::filesystem::copy(folder / "race/fsdp=2", folder / "race/fsdp=3");
  // This run fails as it sets the earlier metrics aside, so they stay in its folder.
  const Result result = run_with_fault(
      race("--training.steps=2 --nproc 2 --layout fsdp=2 --layout fsdp=3 --layout fsdp=1 "
           "--layout fsdp=1,model.dim=1000000,model.ffn_hidden_dim=1000000"),
      {.call = "rename",
       .part = "fsdp=2/metrics",
       .error_number = EACCES,
       .count = FileFault::kAlways});
  EXPECT_EQ(result.status, 3) << result.err;
  EXPECT_EQ(metrics("race/fsdp=2").size(), 2);
  const Arguments causes = failures_in(result);
  EXPECT_TRUE(contains(causes.at(0), {"rank 0", "metrics"}));
  EXPECT_TRUE(contains(causes.at(1), {"needs 3 ranks"}));
  EXPECT_EQ(causes.at(2), "");
  EXPECT_TRUE(contains(causes.at(3), {"GiB"}));
  const Json runs = Json::parse(result.out).at("runs");
  for (const int failed : {0, 1, 3}) EXPECT_TRUE(runs.at(failed).at("job_wps").is_null());
}

TEST_F(Race, RefusesWhatIsWrongBeforeAnyLayoutRuns) {
  for (const auto& [flags, parts] : std::map<std::string, Arguments>{
           {"--layout fsdp=1 --layout xp=2", {"xp=2"}},
           {"--layout fsdp=1 --layout pp=2,training.local_batch=2", {"pp=2", "unknown key"}},
           {"--layout fsdp=5 --layout tp=4", {"--layout fsdp=5", "global_batch_size", "n_heads"}},
           {"--layout fsdp=1 --layout fsdp=2 --training.dataset_path=absent.txt", {"absent.txt"}},
           {"--search", {"--nproc"}}}) {
    EXPECT_TRUE(ends_with_error(run(race(flags)), 2, parts)) << flags;
  }
  EXPECT_FALSE(io::path_exists(folder / "race"));
}

TEST_F(Race, CtrlCStopsAllOfIt) {
  const std::string endless = concat("fsdp=2", kEndlessKeys);
  Program program(race("--layout " + endless + " --layout fsdp=1"));
  wait_for_steps_of(endless);
  program.signal(SIGINT);
  EXPECT_EQ(program.finish().status, 128 + SIGINT);
  EXPECT_FALSE(io::path_exists(folder / "race/one-rank"));
}

class RaceOfTwoMachines : public Race {
 protected:
  [[nodiscard]] Arguments on_machine(int index, const std::string& flags) const {
    return race(concat(flags,
                       " --training.steps=2 --nnodes=2 --master-addr=127.0.0.1 --master-port=",
                       port_.number(), " --node-rank=", index));
  }

 private:
  ReservedPort port_;
};

TEST_F(RaceOfTwoMachines, OnlyTheFirstReportsAndBothEndWithItsStatus) {
  const std::string doomed = concat("tp=2", kEndlessKeys);
  const std::string flags = "--layout " + doomed + " --layout fsdp=1 --layout pp=2";
  Program first(on_machine(0, flags));
  Program second(on_machine(1, flags));
  wait_for_steps_of(doomed);
  ::kill(second.ranks().at(0), SIGKILL);
  const Result result = first.finish();
  const Result other = second.finish();
  EXPECT_EQ(std::pair(result.status, other.status), std::pair(3, 3)) << result.err;
  EXPECT_EQ(other.out, "");
  const Arguments causes = failures_in(result);
  EXPECT_TRUE(contains(causes.at(0), {"rank 1 was killed by signal 9"}));
  EXPECT_EQ(causes.at(1) + causes.at(2), "");
}

TEST_F(RaceOfTwoMachines, ALostMachineLeavesTheLayoutsThatDoNotNeedIt) {
  const std::string doomed = concat("tp=2", kEndlessKeys, ",comm.train_timeout_seconds=100");
  const std::string flags =
      "--comm.train_timeout_seconds=2 --layout " + doomed + " --layout pp=2 --layout fsdp=1";
  Program first(on_machine(0, flags));
  const Program second(on_machine(1, flags));
  wait_for_steps_of(doomed);
  second.signal(SIGKILL);
  const Result result = first.finish();
  EXPECT_EQ(result.status, 3) << result.err;
  const Arguments causes = failures_in(result);
  EXPECT_TRUE(contains(causes.at(0), {"started rank 1 does not answer"}));
  EXPECT_TRUE(contains(causes.at(1), {"needs 2 ranks"}));
  EXPECT_EQ(causes.at(2), "");
}

TEST_F(RaceOfTwoMachines, ARefusalOrAStopReachesBoth) {
  Program waiting(on_machine(1, "--layout fsdp=5"));
  EXPECT_TRUE(ends_with_error(run(on_machine(0, "--layout fsdp=5")), 2, {"needs 5 ranks"}));
  EXPECT_EQ(waiting.finish().status, 2);

  const std::string flags = concat("--layout fsdp=1", kEndlessKeys, " --layout fsdp=2");
  Program first(on_machine(0, flags));
  Program idle(on_machine(1, flags));
  wait_for_steps_of(concat("one-rank", kEndlessKeys));
  idle.signal(SIGTERM);
  EXPECT_EQ(idle.finish().status, 128 + SIGTERM);
  EXPECT_EQ(first.finish().status, 128 + SIGTERM);
}

TEST_F(Race, ASearchTimesTheRealRunsFirstStepsAndCalibratesPlan) {
  std::string text = replaced(io::read_file(folder / "config.toml"), "total_steps = 12\n", "");
  text += "[validation]\nenable = true\nallow_overlap = true\ndataset_path = '" +
          (folder / "text.txt").string() + "'\n";
  io::replace_file(folder / "config.toml", replaced(text, "steps = 12", "steps = 20"));
  const Result result = succeed(race("--search --nproc 2"));
  const Json report = Json::parse(result.out);
  ASSERT_GE(report.at("runs").size(), 2);
  std::string flags;
  for (const Json& run : report.at("runs")) {
    EXPECT_EQ(run.at("common_steps"), 7);
    if (run.at("run") == report.at("fastest")) flags = run.at("flags");
  }
  const io::Path winner = report.at("fastest").get<std::string>();
  EXPECT_FALSE(read_metrics(winner).back().contains("val_loss"));
  EXPECT_FALSE(io::path_exists(winner / "checkpoint"));

  succeed(train("real", "--nproc 2 " + flags));
  Metrics real = metrics("real");
  ASSERT_EQ(real.size(), 20);
  real.resize(7);
  expect_same_run(read_metrics(winner), real, 0);

  const Json plan =
      Json::parse(succeed(Arguments{"plan", folder / "config.toml", "--calibrate",
                                    folder.write("report.json", result.out)} +
                          words("--json --world-size 2 --checkpoint.no_enable " + flags))
                      .out);
  double job_wps = 0;
  for (const Json& run : report.at("runs")) job_wps = std::max<double>(job_wps, run.at("job_wps"));
  EXPECT_NEAR(12 * 24 / plan.at("estimated_step_seconds").get<double>() / job_wps, 1, 0.01);

  // The command line's steps cut the runs, and leave the schedule alone.
  const Json cut = Json::parse(succeed(race("--search --nproc 1 --training.steps=4")).out);
  real.resize(4);
  expect_same_run(read_metrics(cut.at("runs").at(0).at("run").get<std::string>()), real, 1e-4);
}

}  // namespace
}  // namespace meshtrain::test
