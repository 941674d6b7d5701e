#include <unistd.h>

#include <array>
#include <csignal>
#include <nlohmann/json.hpp>
#include <thread>

#include "diagnostics/text.h"
#include "tests/support/program.h"

namespace meshtrain::test {
namespace {

class Timing : public SmallRun {
 protected:
  static double sum_under(const MetricsRow& row, const std::string& prefix) {
    double sum = 0;
    for (const auto& [name, value] : row) {
      if (!name.starts_with(prefix)) continue;
      EXPECT_GE(value, -1e-9) << name;
      sum += value;
    }
    return sum;
  }

  static std::string names_under(const MetricsRow& row, const std::string& prefix) {
    std::vector<std::string> names;
    for (const auto& [name, value] : row) {
      if (name.starts_with(prefix)) names.push_back(name.substr(prefix.size()));
    }
    return join(names, " ");
  }

  static double seconds_timed(const MetricsRow& row) {
    return row.at("steps_timed") * row.at("step_seconds");
  }

  /// For a run that neither validates nor saves between its lines.
  static void expect_all_time_accounted_for(const Metrics& rows) {
    for (size_t i = 1; i < rows.size(); ++i) {
      const MetricsRow& row = rows[i];
      const auto since = [&](const char* field) { return row.at(field) - rows[i - 1].at(field); };
      SCOPED_TRACE(concat("step ", row.at("step")));
      EXPECT_EQ(row.at("steps_timed"), since("step"));
      EXPECT_NEAR(seconds_timed(row) / since("timestamp"), 1, 0.02);
      EXPECT_NEAR(row.at("job_wps") * since("timestamp") / since("tokens_seen"), 1, 0.02);
      EXPECT_NEAR(sum_under(row, "seconds/") / row.at("step_seconds"), 1, 0.02);
      EXPECT_NEAR(sum_under(row, "memory_gib/"), row.at("memory_gib"), 1e-9);
      EXPECT_GE(row.at("max_step_seconds"), row.at("step_seconds") * (1 - 1e-9));
    }
  }
};

TEST_F(Timing, ThePartsAddUpToTheTimeBetweenTwoLinesOnEveryAxis) {
  const std::vector<std::array<std::string, 3>> cases{
      {"fsdp=1", "", "compute data optimizer other"},
      {"ddp=2,tp=2", "--optimizer.name=Muon", "compute data ddp optimizer other sync tp"},
      {"cp=2,ep=2", "--model.name=mixtral", "compute cp data ep fsdp optimizer other sync"},
      {"pp=2,fsdp=2", "--training.local_batch_size=2",
       "bubble compute data fsdp optimizer other pp sync"},
      {"pp=3",
       "--training.local_batch_size=4 --model.n_layers=6 --model.tie_embeddings "
       "--parallelism.pipeline_parallel_schedule=ZBVZeroBubble",
       "bubble compute data optimizer other pp sync"}};
  for (const auto& [layout, flags, parts] : cases) {
    SCOPED_TRACE(layout);
    succeed(train(layout, flags + " --metrics.log_freq=4 --checkpoint.no_enable "
                                  "--training.global_batch_size=4") +
            on_layout(layout));
    const Metrics rows = metrics(layout);
    ASSERT_EQ(rows.size(), 4);
    expect_all_time_accounted_for(rows);
    EXPECT_EQ(names_under(rows.back(), "seconds/"), parts);
    EXPECT_EQ(rows.back().contains("slowest_rank"), layout != "fsdp=1");
  }
}

// `other` takes whatever no part claims, so the sum alone would not notice a part that is missed.
// A busy machine can stall any one step there, but not all of them.
TEST_F(Timing, TheNamedPartsLeaveUnderTwoPercentOfAStep) {
  for (const std::string layout : {"fsdp=1", "tp=2", "pp=2"}) {
    succeed(train(layout,
                  "--model.dim=256 --model.ffn_hidden_dim=2048 --training.seq_len=256 "
                  "--training.global_batch_size=2 --training.steps=8 --checkpoint.no_enable") +
            on_layout(layout));
    double least = 1;
    for (const MetricsRow& row : metrics(layout))
      least = std::min(least, row.at("seconds/other") / row.at("step_seconds"));
    EXPECT_LT(least, 0.02) << layout;
  }
}

TEST_F(Timing, ARunThatIsStoppedBetweenTwoLinesWritesALastOne) {
  Program program(train("run", concat(kEndlessly, " --nproc 2 --metrics.log_freq=1000000")));
  program.wait_for_output("step: 1 ");
  program.signal(SIGTERM);
  EXPECT_TRUE(contains(program.finish().out, {"\ntime: "}));
  const Metrics rows = metrics("run");
  ASSERT_EQ(rows.size(), 2);
  EXPECT_EQ(rows.back().at("step"), saved_steps("run").front());
  expect_all_time_accounted_for(rows);
}

TEST_F(Timing, CompareReadsWhereTheTimeAndTheMemoryWent) {
  succeed(train("run", "--training.local_batch_size=2 --metrics.log_freq=4") + on_layout("pp=2"));
  const Result result = succeed({"compare", folder / "run", "--json"});
  const auto run = nlohmann::json::parse(result.out).at("runs").at(0);
  double seconds = 0;
  for (const MetricsRow& row : metrics("run"))
    seconds +=
        seconds_timed(row) - (row.contains("startup_seconds") ? row.at("startup_seconds") : 0);
  constexpr double kSteadySteps = 10;
  EXPECT_NEAR(run.at("job_wps").get<double>() * seconds, kSteadySteps * 12 * 24, 1e-3);
  ASSERT_EQ(run.at("stages").size(), 2);
  for (const auto& whole : {run, run.at("stages").at(0), run.at("stages").at(1)}) {
    double sum = 0;
    for (const auto& part : whole.at("seconds")) sum += part.get<double>();
    EXPECT_NEAR(sum * kSteadySteps / seconds, 1, 0.02);
    EXPECT_GT(whole.at("seconds").at("bubble"), 0);
  }
}

// The lines are far apart, so that the ranks also look for the bubble between two of them.
TEST_F(Timing, APipelineReportsEachStage) {
  const Result result = succeed(train("run",
                                      "--training.steps=105 --lr_scheduler.total_steps=105 "
                                      "--training.global_batch_size=2 --metrics.log_freq=1000 "
                                      "--training.local_batch_size=2 --checkpoint.no_enable "
                                      "--metrics.enable_tensorboard") +
                                on_layout("pp=2"));
  expect_all_time_accounted_for(metrics("run"));
  const MetricsRow row = metrics("run").back();
  double weights = 0;
  for (const std::string stage : {"stage/0/", "stage/1/"}) {
    EXPECT_NEAR(sum_under(row, stage + "seconds/") / row.at("step_seconds"), 1, 0.02);
    EXPECT_GT(row.at(stage + "seconds/bubble"), 0);
    const double own = row.at(stage + "memory_gib/weights");
    EXPECT_EQ(row.at(stage + "memory_gib/gradients"), own);
    EXPECT_EQ(row.at(stage + "memory_gib/optimizer"), 2 * own);
    weights += own;
  }
  constexpr double kParameters =
      (2 * ((37 * 160) + (3 * 37 * 53) + (2 * 37))) + 37 + (2 * 263 * 37);
  EXPECT_EQ(weights * 0x1p30, 4 * kParameters);
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  EXPECT_TRUE(contains(result.out, {"\ntime: ", "  bubble ", concat(" on ", host.data(), "\n"),
                                    "stage 0 (embedding", "stage 1 (", "head): "}));
  EXPECT_TRUE(contains(io::read_file(folder / "run/metrics.jsonl"),
                       {concat(R"("slowest_host":")", host.data(), "\"")}));
}

TEST_F(Timing, APauseOfAnyRankAtAnyMomentShowsInTheLineThatItDelays) {
  Program program(train("run", concat(kEndlessly, " --nproc 2 --metrics.log_freq=2")));
  program.wait_for_output("step: 4 ");
  const std::vector<std::vector<int>> stopped{{0, 1}, {0}, {1}, {0}, {1}, {1}, {0, 1}};
  for (size_t pause = 0; pause < stopped.size(); ++pause) {
    const std::vector<pid_t> ranks = program.ranks();
    for (const int rank : stopped[pause]) ::kill(ranks.at(rank), SIGSTOP);
    std::this_thread::sleep_for(std::chrono::milliseconds(pause == 0 ? 4000 : 200));
    for (const int rank : stopped[pause]) ::kill(ranks.at(rank), SIGCONT);
    const auto lines = std::ranges::count(io::read_file(folder / "run/metrics.jsonl"), '\n');
    program.wait_for_output("step: ", static_cast<int>(lines) + 2);
  }
  program.signal(SIGTERM);
  program.finish();
  const Metrics rows = metrics("run");
  expect_all_time_accounted_for(rows);
  EXPECT_TRUE(std::ranges::any_of(
      rows, [](const MetricsRow& row) { return row.at("max_step_seconds") > 3.9; }));
}

TEST_F(Timing, SlowDataOnOneRankShowsAsDataAndNamesThatRank) {
  const SlowFiles slow({.call = "read", .part = ".bin", .rank = 1, .milliseconds = 250});
  succeed(train("run",
                "--nproc 2 --training.global_batch_size=2 --training.steps=6 "
                "--metrics.log_freq=6 --checkpoint.no_enable"));
  expect_all_time_accounted_for(metrics("run"));
  const MetricsRow row = metrics("run").back();
  EXPECT_EQ(row.at("slowest_rank"), 1);
  EXPECT_GT(row.at("seconds/data"), row.at("seconds/fsdp"));
  EXPECT_EQ(row.at("data_wait_seconds"), row.at("seconds/data"));
}

TEST_F(Timing, ASlowWriteOfOneLineShowsInTheNext) {
  const SlowFiles slow({.call = "write", .part = "metrics.jsonl", .milliseconds = 500});
  succeed(train("run", "--nproc 2 --training.steps=2 --checkpoint.no_enable"));
  expect_all_time_accounted_for(metrics("run"));
  EXPECT_GE(metrics("run").back().at("seconds/other"), 0.5);
  EXPECT_EQ(metrics("run").back().at("slowest_rank"), 0);
}

TEST_F(Timing, ValidationAndSavingAreLeftOut) {
  const auto seconds_left_out = [&](const std::string& name, const std::string& flags) {
    succeed(train(name, "--nproc 2 --training.steps=3 --metrics.log_freq=3 " + flags));
    const Metrics rows = metrics(name);
    const MetricsRow& before = rows.at(rows.size() - 2);
    return rows.back().at("timestamp") - before.at("timestamp") - seconds_timed(rows.back());
  };
  {
    const SlowFiles slow({.call = "sync", .part = ".draft", .rank = 1, .milliseconds = 500});
    EXPECT_GE(seconds_left_out("saved", "--checkpoint.interval=2"), 0.5);
  }
  const io::Path held_out = folder / "held-out.bin";
  succeed({"tokenize", folder.write("other.txt", std::string(100, 'a')), "--output", held_out});
  const SlowFiles slow({.call = "read", .part = "held-out", .rank = 1, .milliseconds = 200});
  EXPECT_GE(seconds_left_out("validated", concat("--checkpoint.no_enable --validation.enable "
                                                 "--validation.dataset_path=",
                                                 held_out.string())),
            0.2);
}

TEST_F(Timing, ALineCoversTheStepsThatItsLaunchHasRun) {
  const std::string flags = "--metrics.log_freq=4 --training.skip_batches=[[7,7]] ";
  succeed(train("run", flags + "--training.steps=5"));
  succeed(train("run", flags));
  std::vector<std::string> lines;
  for (const MetricsRow& row : metrics("run")) {
    constexpr double kTokensOfStep = 12 * 24;
    const double startup = row.contains("startup_tokens") ? row.at("startup_tokens") : 0;
    lines.push_back(
        concat(row.at("step"), ":", row.at("steps_timed"), ":", startup / kTokensOfStep));
    EXPECT_NEAR(row.at("job_wps") * row.at("step_seconds"), kTokensOfStep, 1e-6);
  }
  EXPECT_EQ(join(lines, " "), "1:1:1 4:3:1 5:1:0 8:2:2 12:4:0");
}

}  // namespace
}  // namespace meshtrain::test
