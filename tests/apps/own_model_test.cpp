#include <nlohmann/json.hpp>

#include "checkpoint/reader.h"
#include "tests/support/program.h"

namespace meshtrain::test {
namespace {

class OwnModel : public SmallRun {
 protected:
  [[nodiscard]] Arguments own(const std::string& command, const std::string& name,
                              const std::string& flags = "") const {
    return own_model() +
           Arguments{command,
                     "examples/own_model/config.toml",
                     "--training.dataset_path",
                     folder / "text.txt",
                     "--job.dump_folder",
                     folder / name} +
           words("--metrics.log_freq=1 --training.steps=12 --checkpoint.interval=4 " + flags);
  }
  [[nodiscard]] at::Tensor saved(const std::string& name, int number, const char* tensor) const {
    return checkpoint::Reader(step(name, number)).read_whole(tensor);
  }
  void expect_same_as_alone(const std::string& name, int first_step) const {
    const Metrics expected = metrics("alone");
    expect_same_run(metrics(name), expected, 1e-5, first_step);
    for (const MetricsRow& row : metrics(name)) {
      EXPECT_NEAR(row.at("z_loss"),
                  expected.at(static_cast<size_t>(row.at("step")) - 1).at("z_loss"), 1e-5);
    }
    EXPECT_TRUE(
        close(saved(name, 12, "model/mixer.mean"), saved("alone", 12, "model/mixer.mean"), 1e-4));
  }
};

TEST_F(OwnModel, IsTheSameRunOnThreeAxesAndResumesAcrossThem) {
  succeed(own("train", "alone"));
  succeed(own("train", "mesh") + on_layout("pp=2,fsdp=2,tp=2"));
  expect_same_as_alone("mesh", 1);
  copy_step("alone", 4, "to-mesh");
  succeed(own("train", "to-mesh") + on_layout("pp=2,fsdp=2,tp=2"));
  expect_same_as_alone("to-mesh", 5);
  copy_step("mesh", 8, "to-one");
  succeed(own("train", "to-one"));
  expect_same_as_alone("to-one", 9);

  const char* frozen = "model/mixer.projection.weight";
  EXPECT_TRUE(identical(saved("mesh", 12, frozen), saved("alone", 4, frozen)));
  EXPECT_FALSE(
      close(saved("mesh", 12, "model/mixer.mean"), saved("mesh", 8, "model/mixer.mean"), 1e-2));
  EXPECT_LT(metrics("alone").back().at("loss"), metrics("alone").front().at("loss") - 0.5);
}

TEST_F(OwnModel, TakesASplitInTheNamesOfItsOwnUnits) {
  const std::string plan = "--json --device cpu --parallelism.pipeline_parallel_degree=2";
  auto stages = nlohmann::json::parse(succeed(own("plan", "plan", plan)).out)
                    .at("module_fqns_per_model_part");
  ASSERT_EQ(stages[0][0], "input");
  stages[1].insert(stages[1].begin(), stages[0].begin() + 1, stages[0].end());
  stages[0] = {"input"};
  succeed(own("train", "alone"));
  const std::string split = "--parallelism.module_fqns_per_model_part=" + stages.dump();
  EXPECT_TRUE(contains(succeed(own("train", "mesh", split) + on_layout("pp=2")).out,
                       {"pipeline stage 0 (embedding): "}));
  expect_same_as_alone("mesh", 1);
}

TEST_F(OwnModel, TakesGroupsAndAZLoss) {
  const std::string flags =
      "--training.steps=4 --training.z_loss=0.01 --metrics.layer_stats_freq=1 --optimizer.groups="
      "[{match='input.*',lr_factor=0},{match='*.wv.*',frozen=true}]";
  succeed(own("train", "start", "--training.steps=0"));
  succeed(own("train", "alone", flags));
  for (const char* still : {"model/input.embedding.weight", "model/layers.0.attention.wv.weight"}) {
    EXPECT_TRUE(identical(saved("alone", 4, still), saved("start", 0, still))) << still;
  }
  // This optimizer has the gradients scaled in place, which the statistics must not see.
  const MetricsRow last = metrics("alone").back();
  double norm = 0;
  for (const auto& [field, value] : last) {
    if (field.starts_with("grad_norm/")) norm = std::hypot(norm, value);
  }
  EXPECT_NEAR(norm / last.at("grad_norm"), 1, 1e-5);
  EXPECT_NE(last.at("head_z_loss"), last.at("z_loss"));
}

TEST_F(OwnModel, HasTheOtherAxesAndCommands) {
  EXPECT_TRUE(
      contains(succeed(own("compare", "layouts", "--layout fsdp=1 --layout ddp=2,cp=2")).out,
               {"The runs agree"}));
  EXPECT_TRUE(contains(succeed(own_model() + words("train --help")).out,
                       {"--model.experts", "--optimizer.alpha", "AdamW, Muon, RMSProp"}));
  const auto planned =
      nlohmann::json::parse(succeed(own("plan", "run", "--json --device cpu")).out);

  const std::string out =
      succeed(own("train", "run",
                  "--training.mixed_precision_param=bfloat16 --debug.cpu_bfloat16=on "
                  "--validation.enable --validation.seq_len=32 --validation.freq=12 "
                  "--validation.allow_overlap --validation.dataset_path") +
              Arguments{folder / "text.txt"})
          .out;
  EXPECT_TRUE(contains(out, {"2,304 of them frozen", "z_loss: "}));
  const MetricsRow last = metrics("run").back();
  EXPECT_NEAR(planned.at("flops_per_token"), last.at("tflops") * 1e12 / last.at("wps"), 1e-3);
  const auto evaluated =
      nlohmann::json::parse(succeed(own_model() + Arguments{"eval", folder / "run", "--json",
                                                            "--data", folder / "text.txt"})
                                .out);
  EXPECT_NEAR(evaluated.at("loss"), last.at("val_loss"), 0.02);
  succeed(own_model() + Arguments{"generate", folder / "run", "--max-new-tokens=3"});
  // Each choice has a row of its own, so no other can change its score.
  const auto first_score = [&](const std::string& choices, const std::string& layout) {
    const io::Path task = folder.write(
        "task.jsonl", R"({"context": "3 squared", "label": 0, "choices": )" + choices + "}");
    return nlohmann::json::parse(
               succeed(own_model() + Arguments{"eval", folder / "run", "--json", "--choices", task,
                                               "--layout", layout})
                   .out)
        .at("log_likelihoods")[0][0]
        .get<double>();
  };
  EXPECT_NEAR(first_score(R"(["is 9"])", "fsdp=1"),
              first_score(R"(["is 9", "is not 10", "x"])", "fsdp=2,tp=2"), 1e-4);
}

TEST_F(OwnModel, WhatCannotWorkIsRefusedByName) {
  succeed(own(
      "train", "run",
      "--training.steps=1 --checkpoint.last_save_model_only --checkpoint.export_dtype=bfloat16"));
  EXPECT_EQ(saved("run", 1, "model/mixer.experts").dtype(), at::kBFloat16);
  EXPECT_EQ(saved("run", 1, "model/mixer.router").dtype(), at::kFloat);
  EXPECT_EQ(saved("run", 1, "model/mixer.mean").dtype(), at::kFloat);
  EXPECT_TRUE(ends_with_error(run(own("train", "run")), 2, {"holds only weights"}));
  EXPECT_TRUE(ends_with_error(run(own_model() + Arguments{"export", folder / "run", folder / "hf"}),
                              2, {"mixer", "Hugging Face name"}));
  EXPECT_TRUE(ends_with_error(run(own("train", "new", "--checkpoint.last_save_in_hf")), 2,
                              {"mixer", "Hugging Face name"}));
  EXPECT_TRUE(ends_with_error(run(own("train", "run", "--model.experts=5")), 2, {"mixer.router"}));
  EXPECT_TRUE(
      ends_with_error(run({"generate", folder / "run"}), 2, {"\"mixer\"", "program that trained"}));
  succeed({"inspect", folder / "run", "--verify"});
}

TEST_F(OwnModel, ABuiltInFamilyTakesTheOptimizerAndThePlainProgramOpensItsCheckpoint) {
  succeed(own_model() + train("run", "--optimizer.name=RMSProp --training.steps=1"));
  succeed({"export", folder / "run", folder / "hf"});
  EXPECT_TRUE(ends_with_error(run(train("run")), 2, {"RMSProp", "initial_load_model_only"}));
  succeed(train("next", "--training.steps=1 --checkpoint.initial_load_path") +
          Arguments{step("run", 1)});
}

}  // namespace
}  // namespace meshtrain::test
