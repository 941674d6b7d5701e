// What a run records of its launches, what `compare` makes of that, and `train --repeat`.

#include <csignal>
#include <nlohmann/json.hpp>
#include <sstream>

#include "diagnostics/stamp.h"
#include "diagnostics/text.h"
#include "job/secrets.h"
#include "report/sink.h"
#include "tests/support/program.h"

namespace meshtrain::test {
namespace {

class History : public SmallRun {
 protected:
  using Json = nlohmann::json;

  [[nodiscard]] std::vector<std::string> lines_of(const std::string& file) const {
    std::vector<std::string> lines;
    std::istringstream text(io::read_file(folder / file));
    for (std::string line; std::getline(text, line);) lines.push_back(line);
    return lines;
  }
  [[nodiscard]] Json launches(const std::string& name) const {
    return Json::parse("[" + join(lines_of(name + "/launches.jsonl"), ",") + "]");
  }
  /// One field of each launch.
  [[nodiscard]] Json each(const std::string& name, const std::string& field) const {
    Json values = Json::array();
    for (const Json& launch : launches(name))
      values.push_back(launch.at(Json::json_pointer(field)));
    return values;
  }
  [[nodiscard]] Result compare(const std::string& first, const std::string& second,
                               const Arguments& flags = {}) const {
    return run(Arguments{"compare", folder / first, folder / second} + flags);
  }
  [[nodiscard]] Json compared(const std::string& first, const std::string& second) const {
    return Json::parse(compare(first, second, {"--json"}).out);
  }
  [[nodiscard]] Arguments repeat(const std::string& name, const std::string& into,
                                 const std::string& flags = "") const {
    return Arguments{"train", "--repeat", folder / name,
                     "--job.dump_folder=" + (folder / into).string()} +
           words(flags);
  }
  void expect_repeated(const std::string& name, const std::string& into, int last_step) const {
    expect_same_run(metrics(into), metrics(name), 0);
    expect_same_tensors(step(into, last_step), step(name, last_step));
  }
  /// Changes one letter of the training text, and keeps its length.
  void change_text() const {
    io::replace_file(folder / "text.txt", "#" + io::read_file(folder / "text.txt").substr(1));
  }
};

TEST_F(History, EachLaunchSaysWhatItWasAndEachLineOfTheLogWhenAndWhere) {
  const std::string before = utc_time(std::floor(report::seconds_since_1970()));
  const Arguments first = train("run", "--training.steps=3");
  succeed(first);
  succeed(train("run", "--training.steps=5 --optimizer.lr=0.001 --nproc 2"));
  EXPECT_EQ(each("run", "/from_step"), Json({0, 3}));
  EXPECT_EQ(each("run", "/last_step"), Json({3, 5}));
  EXPECT_EQ(each("run", "/ranks"), Json({1, 2}));
  EXPECT_EQ(join(each("run", "/start/kind").get<Arguments>()), "seed, resume");
  EXPECT_EQ(join(each("run", "/ending").get<Arguments>()), "finished, finished");
  const Json all = launches("run");
  const auto command = all[0].at("command").get<Arguments>();
  EXPECT_EQ(Arguments(command.begin() + 1, command.end()), first);
  EXPECT_EQ(all[1].at("hosts").get<Arguments>(), Arguments{host_name()});
  EXPECT_EQ("meshtrain " + all[0].at("build").at("version").get<std::string>() + "\n",
            succeed({"--version"}).out);
  if (std::filesystem::exists(project_root() / ".git")) {
    const std::string commit = all[0].at("build").at("commit");
    EXPECT_EQ((commit + "-").find_first_not_of("0123456789abcdef"), 12) << commit;
  }
  EXPECT_EQ(all[0].at("data"), all[1].at("data"));
  EXPECT_EQ(all[0].at("data").at("training").at(0).at("path"), (folder / "text.txt").string());
  EXPECT_TRUE(contains(all[0].at("config").get<std::string>(), {"lr = 0.003"}));
  EXPECT_TRUE(
      io::read_file(folder / "run/config.toml").ends_with(all[1].at("config").get<std::string>()));

  const std::string after = utc_time(report::seconds_since_1970() + 1);
  const Arguments log = lines_of("run/meshtrain.log");
  EXPECT_GT(log.size(), 5);
  for (const std::string& line : log) {
    const std::string time = line.substr(0, before.size());
    EXPECT_TRUE(before <= time && time <= after) << line;
    EXPECT_TRUE(line.substr(time.size()).starts_with(" " + host_name() + " ")) << line;
  }
}

TEST_F(History, ARunThatChangedIsToldFromOneTrainedAnewFromItsConfig) {
  succeed(train("changed", "--training.steps=6"));
  succeed(train("changed", "--optimizer.lr=0.001 --training.global_batch_size=4"));
  succeed({"train", folder / "changed/config.toml", "--job.dump_folder", folder / "anew"});
  const Json report = compared("changed", "anew");
  EXPECT_EQ(report.at("pass"), false);
  const Json& keys = report.at("differing_keys");
  EXPECT_EQ(keys.size(), 2) << keys;
  EXPECT_EQ(keys.at("optimizer.lr").get<Arguments>(),
            (Arguments{"0.003, then 0.001 from step 7", "0.001"}));
  EXPECT_EQ(keys.at("training.global_batch_size").get<Arguments>(),
            (Arguments{"12, then 4 from step 7", "4"}));
  const Json& changes = report.at("runs").at(0).at("changes");
  EXPECT_EQ(changes.size(), 3) << changes;
  EXPECT_EQ(changes.at(0), Json::parse(R"({"step": 7, "key": "optimizer.lr", "before": "0.003",
                                           "after": "0.001"})"));
  EXPECT_EQ(report.at("runs").at(1).at("changes"), Json::array());
  const Arguments shown{"0.003, then 0.001 from step 7", "changes within a run"};
  const std::string text = compare("changed", "anew", {"--html", folder / "page.html"}).out;
  for (const std::string& part : shown) {
    EXPECT_TRUE(contains(text, {part}));
    EXPECT_TRUE(contains(io::read_file(folder / "page.html"), {part}));
  }
  EXPECT_TRUE(contains(io::read_file(folder / "page.html"), {"optimizer.lr becomes 0.001"}));

  succeed(repeat("changed", "again"));
  expect_repeated("changed", "again", 12);
}

TEST_F(History, ThreeLaunchesWithOtherRatesBatchesAndMeshesAreRepeatedBitForBit) {
  const std::string bitwise = "--training.bitwise ";
  succeed(train("run", bitwise + "--training.steps=3"));
  succeed(train("run", bitwise + "--training.steps=6 --optimizer.lr=0.001") + on_layout("tp=2"));
  succeed(train("run", bitwise + "--training.steps=9 --training.global_batch_size=4") +
          on_layout("fsdp=2"));
  const std::string recorded = io::read_file(folder / "run/launches.jsonl");
  EXPECT_TRUE(contains(succeed(repeat("run", "again")).out, {"part 3 of 3", "step: 9 "}));
  expect_repeated("run", "again", 9);
  EXPECT_EQ(each("again", "/ranks"), Json({1, 2, 2}));
  EXPECT_EQ(each("again", "/repeats/timestamp"), each("run", "/timestamp"));
  const Json report = compared("run", "again");
  EXPECT_EQ(report.at("bit_identical"), true);
  EXPECT_EQ(report.at("differing_keys"), Json::object());

  // The bitwise mode needs none of the original's meshes.
  succeed(repeat("run", "alone", "--nproc 1"));
  EXPECT_EQ(each("alone", "/ranks"), Json({1, 1, 1}));
  expect_repeated("run", "alone", 9);
  EXPECT_EQ(io::read_file(folder / "run/launches.jsonl"), recorded);
}

TEST_F(History, StepsThatARollbackUndidCountOnlyInTheAbandonedRun) {
  succeed(train("run", "--training.steps=8"));
  succeed(train("run", "--optimizer.lr=0.01"));
  succeed(train("run", "--checkpoint.load_step=4 --optimizer.lr=0.001"));
  EXPECT_EQ(launches("run").at(2).at("start").at("kind"), "rollback");
  EXPECT_EQ(
      compared("run", "run/abandoned-1").at("differing_keys").at("optimizer.lr").get<Arguments>(),
      (Arguments{"0.003, then 0.001 from step 5", "0.003, then 0.01 from step 9"}));
  succeed(repeat("run", "again"));
  EXPECT_EQ(each("again", "/last_step"), Json({4, 12}));
  expect_repeated("run", "again", 12);
}

TEST_F(History, AKilledLaunchCountsUpToTheStepThatWasResumed) {
  const std::string flags = "--lr_scheduler.total_steps=1000000 --checkpoint.keep_latest_k=0 ";
  {
    Program program(train("run", flags + "--training.steps=1000000"));
    program.wait_for_output("step: 6 ");
    program.signal(SIGKILL);
    program.finish();
  }
  EXPECT_EQ(launches("run").at(0).at("ending"), "open");
  // The run falls back to an earlier checkpoint than its newest.
  for (const int64_t saved : saved_steps("run")) {
    if (saved > 4) std::filesystem::remove_all(step("run", static_cast<int>(saved)));
  }
  succeed(train("run", flags + "--training.steps=7 --optimizer.lr=0.001"));
  EXPECT_EQ(join(each("run", "/ending").get<Arguments>()), "killed, finished");
  EXPECT_GE(launches("run").at(0).at("last_step"), 6);
  succeed(repeat("run", "again"));
  EXPECT_EQ(each("again", "/last_step"), Json({4, 7}));
  expect_repeated("run", "again", 7);
}

TEST_F(History, ARepeatThatIsCutOffGoesOnWhereItWas) {
  succeed(train("run", "--training.steps=2"));
  succeed(train("run", "--training.steps=6 --optimizer.lr=0.001"));
  const FileFault full_disk{.call = "write",
                            .part = "metrics.jsonl",
                            .error_number = ENOSPC,
                            .skipped = 3,
                            .count = FileFault::kAlways};
  EXPECT_EQ(run_with_fault(repeat("run", "again"), full_disk).status, 1);
  EXPECT_EQ(join(each("again", "/ending").get<Arguments>()), "finished, failed");
  std::filesystem::remove_all(step("again", 5));
  std::filesystem::remove_all(step("again", 6));
  EXPECT_FALSE(contains(succeed(repeat("run", "again")).out, {"part 1 of 2"}));
  expect_repeated("run", "again", 6);
}

TEST_F(History, DataGoesByItsContentsAndNotByItsPath) {
  const std::string flags = "--training.steps=2 --checkpoint.no_enable --training.no_shuffle";
  succeed(train("run", flags));
  std::filesystem::copy(folder / "text.txt", folder / "moved.txt");
  change_text();
  succeed(train("other", flags));
  const Json report = compared("run", "other");
  EXPECT_EQ(report.at("differing_keys").size(), 1);
  EXPECT_TRUE(report.at("differing_keys").contains("training data"));
  EXPECT_EQ(report.at("not_ranked_because"), "their training data differ");

  EXPECT_TRUE(ends_with_error(run(repeat("run", "again")), 2,
                              {"training data", "text.txt", "has changed"}));
  EXPECT_FALSE(std::filesystem::exists(folder / "again"));
  succeed(repeat("run", "again") + Arguments{"--training.dataset_path", folder / "moved.txt"});
  expect_same_run(metrics("again"), metrics("run"), 0);
  EXPECT_FALSE(compared("run", "again").at("differing_keys").contains("training data"));
}

TEST_F(History, ChangedDataOfALaterLaunchIsRefusedBeforeTheFirstStep) {
  const io::Path first = folder.write("first.txt", io::read_file(folder / "text.txt") + "More.");
  succeed(train("run", "--training.steps=2") + Arguments{"--training.dataset_path", first});
  succeed(train("run", "--training.steps=4"));
  EXPECT_TRUE(
      contains(compared("run", "run").at("runs").at(0).at("changes").dump(), {"training data"}));
  change_text();
  EXPECT_TRUE(ends_with_error(run(repeat("run", "again")), 2, {"text.txt", "from step 3 on"}));
  EXPECT_FALSE(std::filesystem::exists(folder / "again"));
}

TEST_F(History, ARepeatStartsFromTheWeightsThatItsOriginalDid) {
  succeed(train("base", "--training.steps=2"));
  succeed(train("run", "--training.steps=2") +
          Arguments{"--checkpoint.initial_load_path", folder / "base"});
  succeed(train("base", "--training.steps=3"));
  succeed(repeat("run", "again"));
  expect_repeated("run", "again", 2);
  std::filesystem::remove_all(step("base", 2));
  EXPECT_TRUE(ends_with_error(run(repeat("run", "third")), 2, {"does not hold the weights"}));
}

TEST_F(History, ARepeatRefusesWhatWouldHarmARunOrMakeAnother) {
  succeed(train("run", "--training.steps=1"));
  succeed(train("saved", "--training.steps=1"));
  succeed(train("unsaved", "--training.steps=1 --checkpoint.no_enable"));
  for (const char* taken : {"saved", "unsaved"}) {
    EXPECT_TRUE(
        ends_with_error(run(repeat("run", taken)), 2, {taken, "holds a run", "job.dump_folder"}));
    EXPECT_EQ(launches(taken).size(), 1);
  }
  EXPECT_TRUE(ends_with_error(run(repeat("run", "run")), 2, {"lies in the run"}));
  EXPECT_TRUE(
      ends_with_error(run({"train", "--repeat", folder / "run"}), 2, {"--job.dump_folder"}));
  EXPECT_TRUE(
      ends_with_error(run(repeat("run", "new", "--optimizer.lr=1")), 2, {"--optimizer.lr"}));
  EXPECT_TRUE(
      ends_with_error(run(repeat("run", "new", "--max-restarts 1")), 2, {"--max-restarts"}));
  EXPECT_TRUE(
      ends_with_error(run(train("new") + Arguments{"--repeat", folder / "run"}), 2, {"--repeat"}));
  EXPECT_TRUE(ends_with_error(run(repeat("absent", "new")), 2, {"absent", "not a dump folder"}));
  EXPECT_TRUE(ends_with_error(run({"train"}), 2, {"config is required"}));
}

TEST_F(History, ARunWithoutARecordIsComparedAndResumedButNotRepeated) {
  succeed(train("old", "--training.steps=4"));
  succeed(train("new", "--training.steps=4"));
  std::filesystem::remove(folder / "old/launches.jsonl");
  const Json report = compared("old", "new");
  EXPECT_EQ(report.at("pass"), true);
  EXPECT_EQ(report.at("differing_keys"), Json::object());
  EXPECT_EQ(report.at("runs").at(0).at("changes"), nullptr);
  succeed(train("old", "--training.steps=6 --optimizer.lr=0.001"));
  EXPECT_EQ(compared("old", "new").at("differing_keys").at("optimizer.lr").at(0),
            "0.003, then 0.001 from step 5");
  EXPECT_TRUE(
      ends_with_error(run(repeat("old", "again")), 2, {"launches.jsonl", "how step 1 was"}));
}

TEST_F(History, ADamagedLineIsKeptAndCostsOnlyWhatCameBeforeIt) {
  succeed(train("run", "--training.steps=2"));
  const std::string damaged = io::read_file(folder / "run/launches.jsonl").substr(0, 99) + "\n";
  io::replace_file(folder / "run/launches.jsonl", damaged);
  succeed(train("run", "--training.steps=3"));
  EXPECT_TRUE(io::read_file(folder / "run/launches.jsonl").starts_with(damaged));
  EXPECT_EQ(compared("run", "run").at("pass"), true);
  EXPECT_TRUE(ends_with_error(run(repeat("run", "again")), 2, {"how step 1 was"}));
}

TEST_F(History, TheLaunchesOfAnEarlierRunAreSetAsideWithItsLog) {
  succeed(train("run", "--training.steps=1 --checkpoint.no_enable"));
  const std::string earlier = io::read_file(folder / "run/launches.jsonl");
  succeed(train("run", "--training.steps=2 --checkpoint.no_enable"));
  EXPECT_EQ(io::read_file(folder / "run/launches.earlier-1.jsonl"), earlier);
  EXPECT_EQ(each("run", "/last_step"), Json::array({2}));
}

TEST_F(History, NoSecretIsRecorded) {
  ::setenv("SOME_SERVICE_TOKEN", "hush-of-a-variable", 1);
  succeed(train("run",
                "--training.steps=1 --metrics.mlflow_uri=http://me:hush@127.0.0.1/?key=hush "
                "--metrics.mlflow_uri me:hush@127.0.0.1 --metrics.mlflow_uri=None") +
          Arguments{"--job.description", "from s3://me:hush@bucket/a with hush-of-a-variable"});
  ::unsetenv("SOME_SERVICE_TOKEN");
  const std::string recorded = io::read_file(folder / "run/launches.jsonl");
  EXPECT_FALSE(contains(recorded, {"hush"}));
  EXPECT_TRUE(contains(recorded, {"from s3://***@bucket/a with ***"}));
}

TEST(Secrets, AreHiddenInACommandAndOrdinaryWordsStay) {
  const auto safe = [](const Arguments& command) {
    return join(job::without_secrets(command), " ");
  };
  EXPECT_EQ(safe({"--a.uri=https://me:p@ss w/rd@host/x", "--a.uri", "host?k=v"}),
            "--a.uri=https://***@host/x --a.uri host?***");
  EXPECT_EQ(safe({"https://me:p?w@host ftp://host/a#b c"}), "https://*** ftp://host/a#*** c");
  EXPECT_EQ(safe({"--model.hub_token", "abc", "--model.api_key=abc", "--json", "x"}),
            "--model.hub_token *** --model.api_key=*** --json x");
  EXPECT_EQ(safe({"HF_TOKEN=abc, Password:  abc and Bearer abc end"}),
            "HF_TOKEN=*** Password:  *** and Bearer *** end");
  EXPECT_EQ(safe({"with hf_" + std::string(34, 'a') + " only"}), "with *** only");
  const Arguments plain{"--training.token_cache=/data/hf_cache/task-0123456789abcdef",
                        "--model.tokenizer_path", "a@b?.json", "a token a step, tokens=5", ""};
  EXPECT_EQ(job::without_secrets(plain), plain);
}

}  // namespace
}  // namespace meshtrain::test
