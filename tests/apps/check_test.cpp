#include <csignal>
#include <nlohmann/json.hpp>
#include <thread>

#include "tests/support/program.h"

namespace meshtrain::test {
namespace {

using Json = nlohmann::json;

/// The details by name, of those that passed or of those that did not.
std::map<std::string, std::string> checks_of(const Result& result, bool ok) {
  std::map<std::string, std::string> details;
  const Json report = Json::parse(result.out);
  for (const Json& check : report.at("checks")) {
    if (check.at("ok") == ok) details[check.at("name")] = check.at("detail");
  }
  return details;
}

TEST(Check, PassesOnOneRankAndNamesItsKernels) {
  const Result result = succeed({"check"});
  EXPECT_EQ(result.err, "");
  EXPECT_TRUE(contains(result.out, {"LibTorch 2.", "RMSNorm (ours, ", "8192 tokens, 2 heads of 128",
                                    "a vocabulary of 50257", "ok      resume", "checks passed"}));
  EXPECT_FALSE(contains(result.out, {"FAILED"}));
}

// These compare the ranks' speed, and so run alone.

TEST(CheckAlone, TriesEachKindOfLayoutOnFourRanksAndLeavesNoFile) {
  const TempFolder folder;
  const Result result =
      succeed(words("check --nproc 4 --json --folder") + Arguments{folder.path()});
  EXPECT_EQ(Json::parse(result.out).at("ok"), true);
  const auto passed = checks_of(result, true);
  for (const char* name :
       {"layout fsdp=4", "layout ddp=4", "layout ddp=2,fsdp=2", "layout fsdp=2,cp=2",
        "layout pp=2,fsdp=2", "layout fsdp=2,tp=2 async", "layout pp=2,tp=2", "all-gather",
        "layout fsdp=4,ep=4 with experts", "reduce-scatter", "all-reduce", "speed of links"}) {
    EXPECT_TRUE(passed.contains(name)) << name;
  }
  EXPECT_TRUE(
      contains(passed.at("resume"), {"saved on fsdp=4", folder.path(), "resumed on pp=2,tp=2"}));
  EXPECT_TRUE(contains(passed.at("bitwise mode"), {"fsdp=4;", "pp=2,tp=2"}));
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

TEST(CheckAlone, NamesARankThatIsStoppedMostOfTheTime) {
  Program program(words("check --nproc 2"));
  program.wait_for_output("ok      resume");
  const pid_t slowed = program.ranks().at(1);
  std::jthread brake([slowed](const std::stop_token& done) {
    while (!done.stop_requested()) {
      ::kill(slowed, SIGSTOP);
      std::this_thread::sleep_for(std::chrono::milliseconds(40));
      ::kill(slowed, SIGCONT);
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  });
  program.wait_for_output("speed of GEMMs");
  brake = {};
  const Result result = program.finish();
  EXPECT_TRUE(ends_with_error(result, 1, {"these checks failed: speed of GEMMs\n"}));
  EXPECT_TRUE(contains(result.out, {"FAILED  speed of GEMMs: rank 1 on ", " is slow"}));
}

}  // namespace
}  // namespace meshtrain::test
