#include <nlohmann/json.hpp>

#include "diagnostics/text.h"
#include "tests/support/program.h"

namespace meshtrain::test {
namespace {

class Pipelines : public SmallRun {
 protected:
  static constexpr const char* kKey = "--parallelism.module_fqns_per_model_part=";
  static constexpr const char* kLopsided =
      R"([["tok_embeddings"],["layers.0","layers.1","layers.2","norm","output"]])";

  static nlohmann::json printed(const Arguments& arguments) {
    return nlohmann::json::parse(succeed(arguments + words("--json")).out);
  }
};

TEST_F(Pipelines, PlanShowsEachStageAndASplitThatCanBePasted) {
  const Arguments question = words(
      "plan configs/llama3_8b.toml --device h100 --parallelism.pipeline_parallel_degree=4 "
      "--training.local_batch_size=8");
  const auto by_flops = printed(question);
  EXPECT_EQ(printed(question + Arguments{kKey + by_flops.at("module_fqns_per_model_part").dump()}),
            by_flops);

  const Arguments uneven =
      question + words("--parallelism.pipeline_parallel_last_stage_less_layers=7");
  const auto planned = printed(uneven);
  const auto& stages = planned.at("stages");
  ASSERT_EQ(stages.size(), 4);
  EXPECT_EQ(stages[1].at("layers"), "layers 9-18");
  const auto seconds = [&](int stage) {
    return stages[stage].at("estimated_busy_seconds").get<double>();
  };
  EXPECT_NEAR(seconds(1) / seconds(0), 10.0 / 9, 0.02);
  EXPECT_NEAR(seconds(1) / planned.at("estimated_step_seconds").get<double>(), 8.0 / 11, 0.02);
  double fullest = 0;
  for (const auto& stage : stages) fullest = std::max<double>(fullest, stage.at("memory_gib"));
  EXPECT_EQ(fullest, planned.at("memory_gib"));
  EXPECT_LT(stages[3].at("memory_gib"), stages[1].at("memory_gib"));
  EXPECT_TRUE(contains(succeed(uneven).out,
                       {"embedding, layers 0-8\n", "layers 29-31, head\n", fixed(seconds(3), 3)}));
}

TEST_F(Pipelines, TheLogOpensWithEachStagesShareOfTheStepAndMemory) {
  const std::string log =
      succeed(train("run", concat("--model.n_layers=3 --training.steps=1 ", kKey, kLopsided)) +
              on_layout("pp=2"))
          .out;
  const auto figures = [&](int stage) {
    const std::vector<std::string> found = first_match(
        log,
        concat("pipeline stage ", stage, ".* busy for (\\d+)% of a step, with ([0-9.]+) (.)iB"));
    return std::pair(std::stoi(found.at(1)),
                     std::stod(found.at(2)) * (found.at(3) == "M" ? 1024 : 1));
  };
  EXPECT_LT(2 * figures(0).first, figures(1).first);
  EXPECT_LE(figures(1).first, 100);
  EXPECT_LT(2 * figures(0).second, figures(1).second);
}

TEST_F(Pipelines, ASplitIsLoggedAndSavedButDoesNotBindTheNextMesh) {
  const std::string flags =
      "--model.n_layers=3 --model.tie_embeddings --lr_scheduler.total_steps=6 --training.steps=";
  succeed(train("one", flags + "6"));
  EXPECT_TRUE(
      contains(succeed(train("run", concat(flags, "2 ", kKey, kLopsided)) + on_layout("pp=2")).out,
               {"pipeline stage 0 (embedding): ", "pipeline stage 1 (layers 0-2, head): "}));
  const Arguments again{"train", folder / "run/config.toml"};
  EXPECT_TRUE(contains(succeed(again + words("--training.steps=3 --nproc 2")).out,
                       {"pipeline stage 0 (embedding): "}));
  EXPECT_TRUE(
      ends_with_error(run(again + words(concat("--job.dump_folder=", (folder / "new").string())) +
                          on_layout("pp=3")),
                      2, {"has 2 stages", "needs 3"}));
  succeed(again + words("--training.steps=4 --parallelism.pipeline_parallel_degree=1"));
  // The second of these resumes a checkpoint that no longer has the split, as a restart does.
  for (const int steps : {5, 6}) {
    EXPECT_TRUE(contains(
        succeed(train("run", concat(flags, steps, " ", kKey, kLopsided)) + on_layout("pp=3")).err,
        {"needs 3", "stages of equal FLOPs"}));
  }
  expect_same_run(metrics("run"), metrics("one"), 1e-5);

  const Arguments eval{"eval", step("run", 6), "--data", folder / "text.txt"};
  const Arguments split = eval + words(concat("--layout pp=2 ", kKey, kLopsided));
  EXPECT_NEAR(printed(split).at("loss"), printed(eval).at("loss"), 1e-5);
  EXPECT_TRUE(ends_with_error(run(eval + words(concat("--layout pp=3 ", kKey, kLopsided))), 2,
                              {"needs 3"}));
}

TEST_F(Pipelines, TheSearchDropsASplitWhereItDoesNotSuit) {
  const Arguments question =
      words(concat("plan configs/llama3_8b.toml --model.n_layers=3 --device h100 --world-size 4 "
                   "--gpus-per-machine 1 --training.global_batch_size=8 ",
                   kKey, kLopsided));
  const auto found = printed(question + words("--search --parallelism.pipeline_parallel_degree=2"));
  int dropped = 0;
  for (const auto& candidate : found.at("candidates")) {
    const std::string flags = candidate.at("flags");
    dropped += flags.find(concat(kKey, "None")) != std::string::npos ? 1 : 0;
    if (candidate.at("layout").at("pp") == 1) continue;
    EXPECT_EQ(printed(question + words("--parallelism.pipeline_parallel_degree=2 " + flags))
                  .at("module_fqns_per_model_part"),
              candidate.at("module_fqns_per_model_part"));
  }
  EXPECT_GT(dropped, 0);
}

}  // namespace
}  // namespace meshtrain::test
