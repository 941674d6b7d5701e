// What `compare` says about the speed of runs, from logs whose right figures are known.

#include <nlohmann/json.hpp>
#include <numeric>

#include "diagnostics/text.h"
#include "report/compare/page.h"
#include "report/compare/tables.h"
#include "tests/support/program.h"

namespace meshtrain::test {
namespace {

using Json = nlohmann::json;

class SpeedReport : public testing::Test {
 protected:
  /// Logs two ranks whose steps have 1,000 tokens and take these seconds, a quarter of them in the
  /// bubble.
  [[nodiscard]] report::RunLog logged(const std::string& name, const std::vector<double>& seconds,
                                      int64_t log_freq = 1, double loss = 2) const {
    std::string lines;
    int64_t first = 1;
    for (int64_t step = 1; step <= std::ssize(seconds); ++step) {
      if (step > 1 && step % log_freq != 0) continue;
      const auto count = static_cast<double>(step - first + 1);
      const double mean = std::accumulate(&seconds[first - 1], &seconds[step - 1] + 1, 0.0) / count;
      Json line{{"step", step},
                {"loss", loss},
                {"steps_timed", count},
                {"step_seconds", mean},
                {"job_wps", 1000 / mean},
                {"wps", 500 / mean},
                {"seconds/compute", 0.75 * mean},
                {"seconds/bubble", 0.25 * mean},
                {"stage/0/seconds/compute", mean}};
      if (first <= 2)
        line.update({{"startup_seconds", seconds[first - 1]}, {"startup_tokens", 1000}});
      lines += line.dump() + "\n";
      first = step + 1;
    }
    return read(name, lines);
  }
  [[nodiscard]] report::RunLog read(const std::string& name, const std::string& lines) const {
    report::RunLog log = report::read_run(folder_.write(name, lines), {});
    log.name = name;
    return log;
  }
  static Json json_of(std::vector<report::RunLog> logs) {
    return Json::parse(as_json(report::compare_runs(std::move(logs), std::nullopt)));
  }

 private:
  TempFolder folder_;
};

TEST_F(SpeedReport, AStallCountsAndTheFirstTwoStepsDoNotHoweverOftenTheRunLogs) {
  for (const int64_t log_freq : {1, 2, 3, 6}) {
    const report::RunLog log = logged("run", {30, 9, 1, 5, 1, 1}, log_freq);
    const Json run = json_of({log}).at("runs").at(0);
    EXPECT_NEAR(run.at("job_wps"), 4000.0 / 8, 1e-9) << log_freq;
    EXPECT_NEAR(run.at("wps"), 2000.0 / 8, 1e-9) << log_freq;
    EXPECT_NEAR(run.at("seconds").at("compute"), 1.5, 1e-9) << log_freq;
    EXPECT_NEAR(run.at("seconds").at("bubble"), 0.5, 1e-9) << log_freq;
    EXPECT_NEAR(run.at("stages").at(0).at("seconds").at("compute"), 2, 1e-9) << log_freq;
    EXPECT_NEAR(report::training_seconds(log).back().value, 47, 1e-9) << log_freq;
  }
}

TEST_F(SpeedReport, ARunOfTwoStepsHasASpeedToo) {
  EXPECT_NEAR(json_of({logged("run", {3, 1})}).at("runs").at(0).at("job_wps"), 500, 1e-9);
}

TEST_F(SpeedReport, ALogOfAnEarlierReleaseGivesTheJobsSpeedByItsTokens) {
  std::string lines;
  for (const int step : {1, 10, 20, 30}) {
    const Json line{{"step", step},
                    {"loss", 2},
                    {"tokens_seen", 1000 * step},
                    {"step_seconds", step == 1 ? 9 : 2}};
    lines += line.dump() + "\n";
  }
  EXPECT_NEAR(json_of({read("run", lines)}).at("runs").at(0).at("job_wps"), 500, 1e-9);
}

TEST_F(SpeedReport, TheFastestMustAgree) {
  std::vector logs{logged("slow", {9, 9, 4, 4}), logged("wrong", {9, 9, 1, 1}, 1, 3),
                   logged("fast", {9, 9, 2, 2})};
  logs[2].estimated_job_wps = 1234;
  logs[2].flags = "--training.local_batch_size=8";
  EXPECT_EQ(json_of(logs).at("fastest"), "fast");
  const std::string text = as_text(report::compare_runs(logs, std::nullopt));
  EXPECT_TRUE(contains(text, {"The fastest that agrees is fast, with 500 +- 0 tokens/s",
                              "plan estimates 1,234", "--training.local_batch_size=8", "75.0%"}));
  EXPECT_FALSE(contains(text, {"within the spread"}));

  // A first run that stands alone may be the faulty one.
  std::swap(logs[0], logs[1]);
  EXPECT_TRUE(json_of(logs).at("fastest").is_null());
}

TEST_F(SpeedReport, ALeadWithinTheSpreadIsSaidToBeOne) {
  const std::vector logs{logged("steady", {9, 9, 2.1, 2.1}), logged("uneven", {9, 9, 1, 3})};
  EXPECT_TRUE(contains(as_text(report::compare_runs(logs, std::nullopt)),
                       {"is uneven, with 500 +- 408 tokens/s", "steady is within the spread."}));
}

TEST_F(SpeedReport, AFailedRunKeepsItsPlaceAndIsNoBaseline) {
  const report::RunLog killed{.name = "killed", .failure = "rank 1 was <killed>"};
  const std::vector logs{killed, logged("a", {1, 1, 2}), killed, logged("b", {1, 1, 1})};
  const Json json = json_of(logs);
  EXPECT_EQ(json.at("pass"), false);
  EXPECT_EQ(json.at("fastest"), "b");
  for (size_t run = 0; run < logs.size(); ++run) {
    EXPECT_EQ(json.at("runs").at(run).at("run"), logs[run].name);
    EXPECT_EQ(json.at("runs").at(run).at("pass"), run % 2 == 1);
    EXPECT_EQ(json.at("runs").at(run).at("failure").is_null(), run % 2 == 1);
  }
  const report::Comparison comparison = report::compare_runs(logs, std::nullopt);
  EXPECT_TRUE(
      contains(as_text(comparison), {"rank 1 was <killed>", "killed failed.", "identical"}));
  EXPECT_TRUE(contains(as_page(comparison), {"rank 1 was &#60;killed&#62;"}));

  const report::Comparison none = report::compare_runs({killed, killed}, std::nullopt);
  EXPECT_TRUE(contains(as_text(none), {"All runs failed."}));
  EXPECT_TRUE(contains(as_page(none), {"All runs failed."}));
  EXPECT_TRUE(json_of({killed}).at("fastest").is_null());
}

}  // namespace
}  // namespace meshtrain::test
