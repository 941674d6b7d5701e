#include <nlohmann/json.hpp>

#include "diagnostics/text.h"
#include "tests/support/program.h"

namespace meshtrain::test {
namespace {

using Json = nlohmann::json;

constexpr const char* kFirst = R"({"step": 1, "loss": 5, "grad_norm": 2, "wps": 1}
{"step": 2, "loss": 4, "grad_norm": 2, "wps": 2}
{"step": 3, "loss": 3, "grad_norm": 2, "wps": 100}
{"step": 4, "loss": 2, "grad_norm": 2, "wps": 110}
)";

class Compare : public SmallRun {
 protected:
  Result against_first(const std::string& second, const std::string& flags = "") {
    return run(
        Arguments{"compare", folder.write("a.jsonl", kFirst), folder.write("b.jsonl", second)} +
        words(flags));
  }
};

TEST_F(Compare, ALogOfStepsAndLossesIsEnough) {
  const Result result = against_first(
      "\xEF\xBB\xBF{\"step\": 4.0, \"loss\": 2.00005}\r\n\r\n{\"step\": 2, \"loss\": 9}\r\n"
      R"({"loss": 4, "step": 2, "more": {"loss": 7}, "note": "x"})"
      "\n"
      R"({"step": 3, "val_loss": 8})"
      "\n"
      R"({"step": 5, "lo)",
      "--json");
  EXPECT_EQ(result.status, 0) << result.err;
  const Json runs = Json::parse(result.out).at("runs");
  EXPECT_NEAR(runs[0].at("wps"), 2 / ((1.0 / 100) + (1.0 / 110)), 1e-9);
  EXPECT_EQ(runs[1].at("common_steps"), 2);
  EXPECT_NEAR(runs[1].at("worst_loss_difference"), 5e-5, 1e-9);
  EXPECT_TRUE(contains(result.err, {"b.jsonl:6", "cut short"}));
}

TEST_F(Compare, ExitsOneBeyondTheTolerance) {
  const std::string off_in_loss =
      "{\"step\": 2, \"loss\": 4}\n{\"step\": 3, \"loss\": 3.001}\n{\"step\": 4, \"loss\": 2.002}";
  EXPECT_EQ(against_first(off_in_loss).status, 1);
  EXPECT_TRUE(contains(against_first(off_in_loss).out, {"at step 3", "2.0e-03"}));
  EXPECT_EQ(against_first(off_in_loss, "--tolerance 0.01").status, 0);
  EXPECT_EQ(against_first(R"({"step": 1, "loss": 5, "grad_norm": 2.001})").status, 1);
}

TEST_F(Compare, NoCommonStepOrANanNeverPasses) {
  for (const char* second : {"", R"({"step": 9, "loss": 1})", R"({"step": 1, "loss": NaN})",
                             R"({"step": 1, "loss": 5, "grad_norm": null})",
                             "{\"step\": 1, \"loss\": 5}\n{\"step\": 9, \"loss\": -Infinity}"}) {
    EXPECT_EQ(against_first(second, "--tolerance 1e9").status, 1) << second;
  }
}

TEST_F(Compare, FindsTheFirstBitThatDiffersPastASkippedStep) {
  const std::string start = "{\"step\": 1, \"loss\": 5}\n{\"step\": 2, \"loss\": null}\n";
  const io::Path first = folder.write("a.jsonl", start + R"({"step": 9, "loss": 1})");
  const Result same = run({"compare", first, first});
  EXPECT_EQ(same.status, 1);
  EXPECT_TRUE(contains(same.out, {"bit-identical at the 3 steps", "but step 2 of"}));
  const io::Path other =
      folder.write("b.jsonl", start + R"({"step": 9, "loss": 1.0000000000000002})");
  EXPECT_TRUE(contains(run({"compare", first, other}).out,
                       {"first differ at step 9, or in the unlogged steps from 3."}));
}

TEST_F(Compare, TakesValidationLossesOnLinesOfTheirOwnAndSkipsNulls) {
  const auto log_with = [&](const std::string& name, double training, double validation) {
    return folder.write(name, concat(R"({"step": 1, "loss": 3, "val_loss": null})", "\n",
                                     R"({"step": 1, "val_loss": )", validation, "}\n",
                                     R"({"step": 2, "val_loss": null, "loss": )", training, "}\n"));
  };
  const io::Path first = log_with("a.jsonl", 2, 2.5);
  EXPECT_TRUE(contains(succeed({"compare", first, first}).out, {"bit-identical"}));
  EXPECT_TRUE(contains(succeed({"compare", first, log_with("b.jsonl", 2, 2.7)}).out,
                       {"first differ at step 1."}));
  EXPECT_TRUE(contains(run({"compare", first, log_with("b.jsonl", 3, 1.5)}).out,
                       {"b.jsonl has the lowest validation loss: 1.5"}));
}

TEST_F(Compare, RefusesWhatIsNotALog) {
  EXPECT_TRUE(ends_with_error(against_first("step,loss\n1,5\n"), 2, {"b.jsonl:1"}));
  EXPECT_TRUE(
      ends_with_error(against_first(R"({"step": 1, "loss": "5"})"), 2, {"b.jsonl:1", "loss"}));
  EXPECT_TRUE(ends_with_error(against_first(R"({"loss": 5})"), 2, {"b.jsonl:1", "step"}));
  EXPECT_TRUE(ends_with_error(run({"compare", folder / "a.jsonl"}), 2, {"two or more"}));
}

TEST_F(Compare, RunsLayoutsAtOneGlobalBatch) {
  Arguments command = train("layouts",
                            "--training.local_batch_size=12 --layout fsdp=1 --layout fsdp=4 "
                            "--layout pp=2,fsdp=2,tp=2 --json");
  command[0] = "compare";
  const Json result = Json::parse(succeed(command).out);
  EXPECT_EQ(result.at("tolerance"), 1e-4);
  EXPECT_EQ(result.at("runs").at(2).at("layout"), "pp=2,fsdp=2,tp=2");
  EXPECT_EQ(result.at("runs").at(2).at("common_steps"), 12);
  EXPECT_EQ(result.at("differing_keys").at("training.local_batch_size"), Json({"12", "3", "6"}));
}

TEST_F(Compare, ThePageDrawsTheValidationLossWhereThereIsOne) {
  const auto page_for = [&](const std::string& value) {
    const io::Path run =
        folder.write("run.jsonl", R"({"step":1,"loss":2,"val_loss":)" + value + "}\n");
    succeed({"compare", run, run, "--html", folder / "page.html"});
    return io::read_file(folder / "page.html");
  };
  EXPECT_TRUE(contains(page_for("3.5"), {"Validation loss by step"}));
  EXPECT_FALSE(contains(page_for(R"({"web":3.5})"), {"Validation loss"}));
}

TEST_F(Compare, RanksAnAblationByValidationLossAndCountsSteps) {
  for (const char* lr : {"1e-5", "1e-2", "1e-3"}) {
    succeed(
        train(lr, concat("--metrics.log_freq=5 --validation.enable --validation.seq_len=24 "
                         "--validation.steps=1 --optimizer.lr=",
                         lr)) +
        Arguments{"--validation.allow_overlap", "--validation.dataset_path", folder / "text.txt"});
  }
  const Arguments command{"compare", folder / "1e-5", folder / "1e-2", folder / "1e-3"};
  const Result result = run(command + words("--json"));
  EXPECT_EQ(result.status, 1);
  const Json runs = Json::parse(result.out).at("runs");
  EXPECT_EQ(Json({runs[0].at("rank"), runs[1].at("rank"), runs[2].at("rank")}), Json({3, 1, 2}));
  EXPECT_EQ(runs[1].at("val_loss"), metrics("1e-2").back().at("val_loss"));
  EXPECT_EQ(runs[1].at("steps"), 12);
  const std::string text = run(command).out;
  EXPECT_TRUE(contains(text, {"1e-2 has the lowest validation loss", "optimizer.lr"}));
  EXPECT_LT(text.find("/1e-2"), text.find("/1e-3"));
  EXPECT_LT(text.find("/1e-3"), text.find("/1e-5"));
}

TEST_F(Compare, ThePageKeepsTextAsTextAndStaysSmall) {
  std::string lines;
  for (int step = 1; step <= 100000; ++step)
    lines += concat(R"({"step":)", step, R"(,"loss":)", step % 97, "}\n");
  const io::Path run = folder.write("<b>&/metrics.jsonl", lines).parent_path();
  io::replace_file(run / "config.toml", "job.description = '<script>alert(1)</script>'");
  succeed({"compare", run, run, "--html", folder / "page.html"});
  const std::string page = io::read_file(folder / "page.html");
  EXPECT_TRUE(contains(page, {"<svg", "&#60;script&#62;alert(1)", "&#60;b&#62;&#38;"}));
  EXPECT_EQ(page.find("<script"), std::string::npos);
  EXPECT_EQ(page.find("<b>"), std::string::npos);
  EXPECT_LT(page.size(), 100000);
}

}  // namespace
}  // namespace meshtrain::test
