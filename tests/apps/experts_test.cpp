#include <nlohmann/json.hpp>

#include "checkpoint/reader.h"
#include "diagnostics/text.h"
#include "tests/support/program.h"

namespace meshtrain::test {
namespace {

using Json = nlohmann::json;

class ExpertReference : public ReferenceRun, public testing::WithParamInterface<const char*> {
 protected:
  ExpertReference() : ReferenceRun(GetParam()) {}

  [[nodiscard]] Arguments on(const std::string& layout, const std::string& name) const {
    return reference(name) + on_layout(layout);
  }

  /// Later steps get more room, since rounding can send a token to another expert.
  void expect_reference(const std::string& name, int first_step = 1) const {
    const Metrics logged = metrics(name);
    const Metrics theirs = published();
    expect_same_run(logged, theirs, 5e-3, first_step);
    if (first_step == 1) expect_same_run({logged.at(0)}, {theirs.at(0)}, 1e-4);
    for (const MetricsRow& row : logged) {
      const auto step = static_cast<size_t>(row.at("step"));
      EXPECT_NEAR(row.at("balance_loss"), theirs.at(step - 1).at("balance_loss"),
                  step == 1 ? 1e-4 : 5e-3);
    }
  }
};

TEST_P(ExpertReference, HoldsOnEachMesh) {
  for (const char* layout : {"fsdp=1", "fsdp=4,ep=4", "fsdp=4,ep=2", "fsdp=2,tp=2,ep=2",
                             "ddp=2,fsdp=2,ep=2", "pp=2,cp=2,ep=2"}) {
    SCOPED_TRACE(layout);
    succeed(on(layout, layout));
    expect_reference(layout);
    EXPECT_EQ(metrics(layout).at(0).at("expert_load"), metrics("fsdp=1").at(0).at("expert_load"));
  }
}

TEST_P(ExpertReference, HoldsAcrossAResumeThatChangesEp) {
  succeed(on("fsdp=4,ep=4", "first"));
  for (const char* layout : {"fsdp=4,ep=4", "fsdp=1", "fsdp=4,ep=2", "fsdp=2,tp=2,ep=2,etp=2"}) {
    SCOPED_TRACE(layout);
    copy_step("first", 6, layout);
    succeed(on(layout, layout));
    expect_reference(layout, 7);
  }
  expect_same_tensors(step("first", 12), step("fsdp=4,ep=4", 12));
}

TEST_P(ExpertReference, InBfloat16TheLossStaysClose) {
  succeed(on("fsdp=1", "exact"));
  succeed(on("fsdp=2,ep=2", "rounded") +
          words("--training.mixed_precision_param=bfloat16 --debug.cpu_bfloat16=on"));
  for (size_t i = 0; i < 12; ++i)
    EXPECT_NEAR(metrics("rounded").at(i).at("loss"), metrics("exact").at(i).at("loss"), 0.02);
}

INSTANTIATE_TEST_SUITE_P(Of, ExpertReference, testing::Values("qwen3_moe", "deepseek_v3"),
                         [](const auto& test) { return test.param; });

Json planned(const std::string& arguments) {
  return Json::parse(succeed(words("plan --json " + arguments)).out);
}

TEST_F(SharedFiles, PlanGivesThePublishedCountsOfModelsWithExperts) {
  const std::string of = "--device h100 ../shared/peer/moe-configs/";
  const std::string qwen = of + "qwen3_moe_debug.toml";
  for (const auto& [arguments, parameters] : std::initializer_list<std::pair<std::string, int64_t>>{
           {of + "deepseek_v3_debug_model.toml", 33'014'016},
           {of + "deepseek_v3_16b.toml", 15'706'484'224},
           {of + "deepseek_v3_16b.toml --model.flavor=236B", 235'741'434'880},
           {of + "deepseek_v3_671b.toml", 671'026'404'352},
           {qwen, 315'758'848},
           {qwen + " --model.flavor=30B-A3B", 30'532'122'624},
           {qwen + " --model.flavor=235B-A22B", 235'093'634'560},
           {qwen + " --model.name=mixtral --model.flavor=8x7B", 46'702'792'704}}) {
    const Json result = planned(arguments);
    EXPECT_EQ(result.at("parameters"), parameters) << arguments;
    EXPECT_FALSE(result.contains("unpriced_units")) << arguments;
  }
  const Json mixtral = planned(qwen + " --model.name=mixtral --model.flavor=8x7B");
  EXPECT_EQ(mixtral.at("active_parameters"), 12'879'925'248);
  const int64_t embedding = int64_t{32000} * 4096;
  EXPECT_EQ(mixtral.at("flops_per_token"),
            (6 * (12'879'925'248 - embedding)) + (int64_t{12} * 32 * 4096 * 4096));
}

class Experts : public SmallRun {
 protected:
  [[nodiscard]] Arguments sparse(const std::string& name, const std::string& flags = "") const {
    return train(name,
                 "--model.name=mixtral --model.num_experts=6 --model.moe_inter_dim=9 " + flags);
  }
  static Arguments as(const std::string& command, Arguments arguments) {
    arguments.front() = command;
    std::ranges::replace(arguments, std::string("--nproc"), std::string("--world-size"));
    return arguments;
  }
};

TEST_F(Experts, ValidationAndRecomputationMoveNoBias) {
  const std::string rate = "--moe.bias_update_rate=0.02 --activation_checkpoint.mode=";
  succeed(sparse("plain", rate + "none") + on_layout("fsdp=2,ep=2"));
  const io::Path held_out = folder.write("held-out.txt", std::string(300, 'a') + "and other words");
  succeed(sparse("busy",
                 rate + "full --validation.enable --validation.freq=1 --validation.seq_len=24") +
          Arguments{"--validation.dataset_path", held_out} + on_layout("fsdp=2,ep=2"));
  checkpoint::Reader plain(step("plain", 12));
  checkpoint::Reader busy(step("busy", 12));
  const std::string bias = "model/layers.1.moe.expert_bias";
  EXPECT_TRUE(plain.read_whole(bias).any().item<bool>());
  EXPECT_TRUE(identical(busy.read_whole(bias), plain.read_whole(bias)));

  const Json evaluated =
      Json::parse(succeed({"eval", folder / "busy", "--data", held_out, "--json"}).out);
  EXPECT_NEAR(evaluated.at("loss"), metrics("busy").back().at("val_loss"), 1e-5);
  EXPECT_TRUE(ends_with_error(run({"export", folder / "busy", folder / "hf"}), 2,
                              {"expert_bias is not zero", "moe.bias_update_rate = 0"}));
  const Result later = run(sparse("later", "--checkpoint.last_save_in_hf") +
                           Arguments{"--checkpoint.initial_load_path", folder / "busy"});
  EXPECT_TRUE(ends_with_error(later, 2, {"expert_bias is not zero in"}));
  EXPECT_EQ(later.out, "");
}

TEST_F(Experts, AFrozenRoutersBiasStaysWhileTheOthersMove) {
  succeed(sparse("run",
                 "--training.steps=2 --moe.bias_update_rate=0.02 "
                 "--optimizer.groups=[{match='layers.0.*',frozen=true}]"));
  checkpoint::Reader reader(step("run", 2));
  EXPECT_FALSE(reader.read_whole("model/layers.0.moe.expert_bias").any().item<bool>());
  EXPECT_TRUE(reader.read_whole("model/layers.1.moe.expert_bias").any().item<bool>());
}

TEST_F(Experts, CompareTakesLayoutsWithEp) {
  const Result result = succeed(
      as("compare", sparse("all", "--layout fsdp=1 --layout fsdp=3,ep=3 --training.steps=3")));
  EXPECT_TRUE(contains(result.out, {"fsdp=3,ep=3"}));
  expect_same_run(metrics("all/fsdp=3,ep=3"), metrics("all/one-rank"), 1e-4);
  EXPECT_GT(metrics("all/fsdp=3,ep=3").back().at("bytes_sent/ep"), 0);
}

TEST_F(Experts, PlanCountsFsdpsBytesExactlyAndTheDispatchsOnAverage) {
  for (const char* layout : {"fsdp=2,ep=2", "fsdp=2,tp=2,ep=2", "fsdp=2,tp=2,etp=2"}) {
    SCOPED_TRACE(layout);
    const Arguments arguments =
        sparse("run", "--training.steps=1 --checkpoint.no_enable") + on_layout(layout);
    succeed(arguments);
    MetricsRow counted = metrics("run").back();
    const Json sent = Json::parse(succeed(as("plan", arguments + words("--device cpu --json"))).out)
                          .at("bytes_sent");
    EXPECT_EQ(sent.at("fsdp"), counted["bytes_sent/fsdp"]);
    EXPECT_EQ(sent.at("tp"), counted["bytes_sent/tp"]);
    EXPECT_NEAR(sent.at("ep"), counted["bytes_sent/ep"], 0.25 * counted["bytes_sent/ep"]);
  }
}

TEST_F(Experts, SearchTriesEpAndItsFlagsGiveTheBest) {
  const std::string question =
      "configs/llama3_8b.toml --model.name=qwen3 --model.flavor=30B-A3B --device h100 --world-size "
      "16 ";
  const Json found = planned(question + "--search");
  EXPECT_GT(found.at("layout").at("ep"), 1);
  EXPECT_EQ(planned(question + found.at("flags").get<std::string>()).at("estimated_wps"),
            found.at("estimated_wps"));
}

TEST_F(Experts, CollapsedRoutingIsNamedOnce) {
  const io::Path same = folder.write("same.txt", std::string(4000, 'a'));
  const Result result = succeed(sparse("run") + Arguments{"--training.dataset_path", same});
  EXPECT_TRUE(contains(result.err, {"routing has collapsed", "moe.balance_loss"}));
  EXPECT_EQ(result.err.find("collapsed"), result.err.rfind("collapsed"));
  EXPECT_FALSE(contains(succeed(sparse("sound", "--optimizer.lr=1e-4")).err, {"collapsed"}));
}

TEST_F(Experts, ADenseModelIgnoresTheirKeysWithAWarning) {
  const Result result = succeed(train(
      "run", "--parallelism.expert_parallel_degree=8 --moe.balance_loss=0.1 --training.steps=1"));
  EXPECT_TRUE(
      contains(result.err, {"expert_parallel_degree is 8", "moe.balance_loss", "no experts"}));
  EXPECT_FALSE(metrics("run").back().contains("expert_load"));
}

TEST_F(Experts, WhatDoesNotFitTogetherIsRefusedByName) {
  for (const auto& [flags, parts] : std::initializer_list<std::pair<std::string, Arguments>>{
           {"--nproc 3 --parallelism.expert_parallel_degree=2",
            {"expert_parallel_degree is 2", "= 3"}},
           {"--parallelism.expert_tensor_parallel_degree=2",
            {"expert_tensor_parallel_degree is 2"}},
           {"--model.top_k=7", {"model.top_k is 7", "model.num_experts = 6"}},
           {"--model.num_expert_groups=4", {"num_expert_groups is 4"}},
           {"--model.num_expert_groups=6 --model.num_limited_groups=1", {"model.top_k is 2"}},
           {"--model.num_limited_groups=2", {"model.num_limited_groups is 2"}},
           {"--model.moe_pattern=MX", {"model.moe_pattern"}},
           {"--model.shared_expert_gate", {"model.shared_expert_gate", "model.num_shared_experts"}},
           {"--model.shared_inter_dim=9", {"model.shared_inter_dim", "model.num_shared_experts"}},
           {"--model.swiglu_limit=3", {"model.swiglu_limit", "clamped_swiglu"}},
           {"--checkpoint.last_save_in_hf --model.mlp_bias", {"model.mlp_bias", "mixtral"}},
           {"--checkpoint.last_save_in_hf --model.router_bias", {"model.router_bias", "mixtral"}},
           {"--checkpoint.last_save_in_hf --model.attention_sinks", {"model.attention_sinks"}},
           {"--checkpoint.last_save_in_hf --model.activation=clamped_swiglu", {"model.activation"}},
           {"--model.kv_lora_rank=8", {"model.kv_lora_rank", "deepseek_v3"}},
           {"--model.name=llama3 --model.num_experts=None", {"moe_inter_dim", "model.num_experts"}},
           {"--checkpoint.last_save_in_hf --moe.bias_update_rate=0.1",
            {"moe.bias_update_rate is 0.1"}},
           {"--checkpoint.last_save_in_hf --model.score_func=sigmoid",
            {"model.score_func", "mixtral"}},
           {"--checkpoint.last_save_in_hf --model.num_shared_experts=1",
            {"model.num_shared_experts"}},
           {"--checkpoint.last_save_in_hf --model.name=llama3", {"model.num_experts", "llama"}}}) {
    EXPECT_TRUE(ends_with_error(run(sparse("run", flags)), 2, parts)) << flags;
  }
  succeed(sparse("run", "--training.steps=1"));
  EXPECT_TRUE(
      ends_with_error(run(sparse("run", "--model.num_experts=5")), 2, {"model.num_experts is 5"}));
}

}  // namespace
}  // namespace meshtrain::test
