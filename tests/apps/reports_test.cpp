// What `compare` concludes from logs, and what becomes of a folder's curves.

#include <nlohmann/json.hpp>
#include <set>

#include "diagnostics/text.h"
#include "report/tensorboard.h"
#include "tests/support/program.h"

namespace meshtrain::test {
namespace {

using Json = nlohmann::json;

class Reports : public SmallRun {
 protected:
  [[nodiscard]] Result compare(const std::string& first, const std::string& second,
                               const std::string& flags = "") const {
    return run(Arguments{"compare", folder / first, folder / second} + words(flags));
  }
  [[nodiscard]] Json ranked_by(const std::string& first, const std::string& second) const {
    return Json::parse(compare(first, second, "--json").out).at("ranked_by");
  }
  /// Other text than the run's usual one.
  [[nodiscard]] std::string text(const std::string& name, int factor) const {
    std::string contents;
    for (int i = 0; i < 200; ++i)
      contents += concat(i, " times ", factor, " is ", i * factor, ". ");
    return folder.write(name, contents);
  }
  [[nodiscard]] static std::string validated_on(const std::string& path) {
    return " --training.steps=2 --validation.enable --validation.steps=1 "
           "--validation.dataset_path=" +
           path;
  }
};

TEST_F(Reports, ALogThatEndsBeforeAnotherFails) {
  std::string lines;
  for (int step = 1; step <= 100; ++step) lines += concat(R"({"loss":2,"step":)", step, "}\n");
  io::replace_file(folder / "whole.jsonl", lines);
  io::replace_file(folder / "short.jsonl", lines.substr(0, lines.find('\n')));
  for (const Result& result :
       {compare("whole.jsonl", "short.jsonl"), compare("short.jsonl", "whole.jsonl")}) {
    EXPECT_EQ(result.status, 1);
    EXPECT_TRUE(contains(result.out, {"short.jsonl ends early, at step 1 of 100."}));
  }
  const Json report = Json::parse(compare("whole.jsonl", "short.jsonl", "--json").out);
  EXPECT_EQ(report.at("pass"), false);
  EXPECT_EQ(report.at("runs").at(0).at("ends_early"), false);
  EXPECT_EQ(report.at("runs").at(1).at("ends_early"), true);
}

TEST_F(Reports, LogsThatAllEndBeforeTheirConfigsSayFailUnlessTheRestWasLeftOut) {
  succeed(train("run", "--training.skip_batches=[[11,12]] --metrics.log_freq=4"));
  EXPECT_EQ(compare("run", "run").status, 0);
  const std::string lines = io::read_file(folder / "run/metrics.jsonl");
  io::replace_file(folder / "run/metrics.jsonl", lines.substr(0, lines.find('\n') + 1));
  const Result result = compare("run", "run");
  EXPECT_EQ(result.status, 1);
  EXPECT_TRUE(contains(result.out, {"ends early, at step 1 of 8."}));
}

TEST_F(Reports, RunsAreRankedOnlyOnTheSameText) {
  const std::string held_out = validated_on(text("held-out.txt", 3));
  const auto on_other_data = [&](const std::string& name, const std::string& flags) {
    succeed(train(name, flags) + Arguments{"--training.dataset_path", text("other.txt", 7)});
  };
  succeed(train("usual", held_out));
  on_other_data("other", "--training.steps=2");
  on_other_data("other-validated", held_out);
  on_other_data("other-set", validated_on(text("second.txt", 5)));
  EXPECT_EQ(ranked_by("usual", "other-validated"), "val_loss");
  EXPECT_EQ(ranked_by("usual", "other-set"), nullptr);
  EXPECT_EQ(ranked_by("usual", "other"), nullptr);
  succeed(train("small", held_out + " --validation.steps=1 --training.global_batch_size=2"));
  succeed(train("large", held_out + " --validation.steps=1"));
  EXPECT_EQ(ranked_by("small", "large"), nullptr);
  const std::string out = compare("usual", "other").out;
  EXPECT_TRUE(contains(out, {"not ranked: their training data differ", "bits per byte"}));
  EXPECT_FALSE(contains(out, {"lowest"}));
  EXPECT_FALSE(out.starts_with("rank") || contains(out, {"\nrank"})) << out;
  // Without checkpoints and recorded launches, the keys show it.
  std::filesystem::remove_all(folder / "other/checkpoint");
  std::filesystem::remove(folder / "other/launches.jsonl");
  EXPECT_TRUE(contains(compare("usual", "other").out, {"training.dataset_path differs"}));
}

TEST_F(Reports, RunsWithOtherTokenizersAreNotRankedEvenIfThePathIsTheSame) {
  const std::string flags = validated_on(text("held-out.txt", 3)) + " --model.vocab_size=300";
  const auto train_with_new_tokenizer = [&](const std::string& name, int factor) {
    std::filesystem::remove_all(folder / "vocabulary");
    io::make_folder(folder / "vocabulary");
    succeed({"tokenize", text("sample.txt", factor), "--output", folder / "vocabulary/a.bin",
             "--train-vocab", concat(280 + factor)});
    succeed(train(name, concat(flags, " --optimizer.lr=0.00", factor)) +
            Arguments{"--model.tokenizer_path", folder / "vocabulary/a.bin.tokenizer"});
  };
  train_with_new_tokenizer("first", 2);
  train_with_new_tokenizer("second", 9);
  const Json report = Json::parse(compare("first", "second", "--json").out);
  EXPECT_EQ(report.at("not_ranked_because"), "their tokenizers differ");
  EXPECT_FALSE(report.at("runs").at(0).contains("rank"));
}

TEST_F(Reports, PythonsWordsForNumbersStayInNames) {
  const io::Path log = folder.write(
      "a.jsonl", R"({"step": 1, "note": "a \" NaN \\", "loss": 2, "odd": [NaN, -Infinity], )"
                 R"("loss/Infinity-Instruct": 3, "accuracy/NaN-words": 0.5})");
  EXPECT_TRUE(contains(succeed({"compare", log, "--html", folder / "a.html"}).out, {"NaN-words"}));
  EXPECT_TRUE(contains(io::read_file(folder / "a.html"), {"Infinity-Instruct"}));
}

// Quadratic time would take far longer than a program gets in these tests.
TEST_F(Reports, ALineOfMillionsOfNansIsRead) {
  std::string line = R"({"step": 1, "loss": 2, "odd": [)";
  for (int i = 0; i < 4'000'000; ++i) line += "NaN,";
  succeed({"compare", folder.write("a.jsonl", line + "0]}\n"), "--json"});
}

TEST_F(Reports, AnEarlierRunsCurvesFollowItsLog) {
  const std::string board = "--metrics.enable_tensorboard --training.steps=";
  const auto files_in = [&](const std::string& name) {
    std::set<io::Path> names;
    for (const io::Path& file : report::event_files_in(folder / name))
      names.insert(file.filename());
    return names;
  };
  succeed(train("run", board + "2"));
  const std::set<io::Path> first = files_in("run/tb");
  ASSERT_EQ(first.size(), 1);
  // A release let a run without checkpoints use a folder that had some.
  std::filesystem::rename(folder / "run/checkpoint", folder / "hidden");
  succeed(train("run", board + "3 --checkpoint.no_enable"));
  std::filesystem::rename(folder / "hidden", folder / "run/checkpoint");
  const std::set<io::Path> second = files_in("run/tb");
  EXPECT_EQ(files_in("run/tb/earlier-1"), first);
  EXPECT_EQ(second.size(), 1);
  succeed(train("run", board + "4"));
  EXPECT_EQ(files_in("run/tb/earlier-2"), second);
  EXPECT_EQ(files_in("run/tb").size(), 2);
  EXPECT_TRUE(files_in("run/tb").contains(*first.begin()));
}

}  // namespace
}  // namespace meshtrain::test
