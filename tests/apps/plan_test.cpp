#include <nlohmann/json.hpp>

#include "diagnostics/text.h"
#include "job/layout.h"
#include "report/axes.h"
#include "tests/support/program.h"

namespace meshtrain::test {
namespace {

using Json = nlohmann::json;

Json plan(const Arguments& arguments) {
  return Json::parse(succeed(Arguments{"plan", "--json"} + arguments).out);
}

TEST_F(SharedFiles, PlanReadsTorchtitansConfigsForAnyWorldSize) {
  for (const auto& [name, parameters] : {std::pair<std::string, int64_t>{"8b", 8'030'261'248},
                                         {"70b", 70'553'706'496},
                                         {"405b", 405'853'388'800}}) {
    const Json result = plan(words(
        concat("../shared/peer/configs/llama3_", name, ".toml --world-size 16384 --device h100")));
    EXPECT_EQ(result.at("parameters"), parameters);
    EXPECT_EQ(result.at("layout").at("fsdp").get<int>() * result.at("layout").at("tp").get<int>(),
              16384);
  }
}

/// The 8B's config leaves the global batch to the mesh, at a local batch of 1.
void expect_search_keeps_global_batch(const std::string& config) {
  const Arguments question =
      words(config + " --training.seq_len=2048 --world-size 64 --device h100");
  const Json found = plan(question + words("--search"));
  for (const Json& candidate : found.at("candidates"))
    EXPECT_EQ(candidate.at("global_batch_size"), 64);
  EXPECT_EQ(plan(question + words(found.at("flags"))).at("tokens"), plan(question).at("tokens"));
  const Json any = plan(question + words("--search --any-batch"));
  EXPECT_GT(any.at("global_batch_size"), 64);
  EXPECT_GT(any.at("estimated_wps"), found.at("estimated_wps"));
}

TEST_F(SharedFiles, SearchKeepsTorchtitansGlobalBatch) {
  expect_search_keeps_global_batch("../shared/peer/configs/llama3_8b.toml");
}

class PlanCommand : public SmallRun {
 protected:
  /// The arguments of `train`, with the number of ranks as `plan` takes it.
  static Json plan_of(Arguments arguments) {
    std::ranges::replace(arguments, std::string("--nproc"), std::string("--world-size"));
    arguments.erase(arguments.begin());
    return plan(arguments + words("--device cpu"));
  }
};

TEST_F(PlanCommand, ItsBytesSentAreThoseThatARunCounts) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"fsdp=3", "--training.mixed_precision_param=bfloat16 --debug.cpu_bfloat16=on"},
      {"ddp=2,fsdp=2", "--model.tie_embeddings --parallelism.fsdp_reshard_after_forward=always"},
      {"fsdp=2,tp=3",
       "--activation_checkpoint.mode=full --parallelism.disable_loss_parallel "
       "--model.attention_backend=math"},
      {"cp=2,tp=2", "--activation_checkpoint.selective_ac_option=op"},
      {"fsdp=2,tp=2", "--parallelism.enable_async_tensor_parallel"},
      {"pp=2,fsdp=2,tp=2",
       "--training.bitwise --model.tie_embeddings --model.attention_bias "
       "--training.mixed_precision_param=bfloat16 --debug.cpu_bfloat16=on"},
      {"cp=3",
       "--parallelism.context_parallel_rotate_method=alltoall "
       "--parallelism.fsdp_reshard_after_forward=never"},
      {"pp=2,fsdp=2,tp=2", "--training.local_batch_size=3 --model.tie_embeddings"},
      {"pp=2,fsdp=2",
       "--training.local_batch_size=6 --parallelism.pipeline_parallel_schedule=ZBVZeroBubble "
       "--model.n_layers=5"}};
  for (const auto& [layout, flags] : cases) {
    SCOPED_TRACE(layout);
    const Arguments arguments =
        train("run", flags + " --training.steps=2 --checkpoint.no_enable") + on_layout(layout);
    succeed(arguments);
    MetricsRow counted = metrics("run").back();
    const Json planned = plan_of(arguments);
    for (const report::Axis& axis : report::kAxes) {
      EXPECT_EQ(planned.at("bytes_sent").at(axis.name), counted[concat("bytes_sent/", axis.name)])
          << axis.name;
    }
    EXPECT_GT(counted["bytes_sent/fsdp"], 0);
    EXPECT_NEAR(planned.at("flops_per_token"), counted["tflops"] * 1e12 / counted["wps"], 1e-3);
  }
}

TEST_F(PlanCommand, ItsMemoryAndBubbleFollowTheLayoutWithoutAnyData) {
  const auto of = [](const std::string& flags) {
    return plan(words("configs/llama3_8b.toml --device h100 --world-size 8 " + flags));
  };
  const auto gib = [](const Json& result, const char* kind) {
    return result.at("memory_gib_by_kind").at(kind).get<double>();
  };
  const Json sharded = of("--activation_checkpoint.mode=none");
  EXPECT_NEAR(gib(sharded, "optimizer"), 8'030'261'248 / 0x1p30, 1e-6);
  EXPECT_LT(gib(of("--activation_checkpoint.mode=full"), "activations"),
            gib(sharded, "activations") / 5);
  EXPECT_FALSE(of("--parallelism.data_parallel_replicate_degree=8").at("fits"));
  EXPECT_NEAR(of("--parallelism.pipeline_parallel_degree=4 --training.local_batch_size=8")
                  .at("pipeline_bubble"),
              3.0 / 11, 1e-9);
  EXPECT_TRUE(
      ends_with_error(run(words("plan configs/llama3_8b.toml --device tpu")), 2, {"tpu", "h100"}));
}

TEST_F(PlanCommand, CountsNcclsBuffersAndWhatAsyncTensorParallelismHides) {
  const auto of = [](const std::string& flags) {
    return plan(words("configs/llama3_70b.toml --device h100 --world-size 256 " + flags));
  };
  const Json whole = of("--parallelism.no_enable_async_tensor_parallel");
  const Json overlapped = of("--parallelism.enable_async_tensor_parallel");
  EXPECT_EQ(overlapped.at("bytes_sent"), whole.at("bytes_sent"));
  EXPECT_LT(overlapped.at("estimated_step_seconds"),
            0.9 * whole.at("estimated_step_seconds").get<double>());
  // The context, and the groups for the totals, FSDP's two collectives and tp.
  EXPECT_EQ(whole.at("memory_gib_by_kind").at("runtime"), 1 + 4);
}

TEST_F(PlanCommand, SearchRanksWhatFitsAndItsFlagsGiveTheBest) {
  const Arguments question = words(
      "configs/llama3_70b.toml --device h100 --world-size 32 --training.global_batch_size=32");
  const Json found = plan(question + words("--search"));
  ASSERT_GT(found.at("candidates").size(), 3);
  double faster = INFINITY;
  for (const Json& candidate : found.at("candidates")) {
    EXPECT_LT(candidate.at("memory_gib"), 80);
    EXPECT_EQ(candidate.at("global_batch_size"), 32);
    EXPECT_LE(candidate.at("estimated_wps"), faster);
    faster = candidate.at("estimated_wps");
  }
  EXPECT_EQ(plan(question + words(found.at("flags"))).at("estimated_wps"),
            found.at("estimated_wps"));
  EXPECT_TRUE(ends_with_error(
      run(words("plan configs/llama3_70b.toml --device h100 --world-size 2 --search")), 2,
      {"--world-size"}));
}

TEST_F(PlanCommand, SearchKeepsTheGlobalBatchUnlessAnyWillDo) {
  expect_search_keeps_global_batch("configs/llama3_8b.toml --training.global_batch_size=-1");
}

TEST_F(PlanCommand, TakesTheGlobalBatchThatTrainWould) {
  const std::string left_open = "--training.global_batch_size=-1 --training.local_batch_size=1 ";
  const auto batch = [&](const std::string& name, const std::string& flags) {
    return plan_of(train(name, left_open + flags)).at("global_batch_size").get<int>();
  };
  EXPECT_EQ(batch("run", "--nproc 4 --search"), 4);
  EXPECT_EQ(batch("run", "--nproc 4 --search --parallelism.tensor_parallel_degree=2"), 2);
  EXPECT_GT(batch("run", "--nproc 4 --search --any-batch"), 4);
  EXPECT_TRUE(ends_with_error(run(words("plan configs/demo.toml --any-batch")), 2, {"--search"}));

  succeed(train("run", "--training.steps=1 --training.global_batch_size=6"));
  EXPECT_EQ(batch("run", "--nproc 2"), 6);
  EXPECT_EQ(batch("run", "--nproc 2 --training.global_batch_size=8"), 8);
  const std::string from =
      concat("--nproc 2 --search --checkpoint.initial_load_path=", step("run", 1).string());
  EXPECT_EQ(batch("new", from), 2);
  EXPECT_EQ(batch("new", from + " --checkpoint.no_initial_load_model_only"), 6);

  const Arguments resume = train("run", left_open + "--training.steps=2 --nproc 2");
  const Json found = plan_of(resume + words("--search"));
  EXPECT_TRUE(contains(succeed(resume + words(found.at("flags"))).out, {"; 6 samples of"}));
}

TEST_F(PlanCommand, GivesABudgetWithARangeAndTakesMeasuredRates) {
  const Arguments question = words(
      "configs/llama3_8b.toml --device h100 --world-size 16 --training.steps=1000 "
      "--training.stages=[{from_step=901,global_batch_size=1024}]");
  const Json assumed = plan(question);
  const double tokens = ((900 * 512.0) + (100 * 1024.0)) * 8192;
  const double later =
      plan(question + words("--training.global_batch_size=1024")).at("estimated_step_seconds");
  const double hours =
      16 * ((900 * assumed.at("estimated_step_seconds").get<double>()) + (100 * later)) / 3600;
  EXPECT_EQ(assumed.at("tokens"), tokens);
  EXPECT_NEAR(assumed.at("estimated_gpu_hours"), hours, 1e-6);
  EXPECT_NEAR(assumed.at("estimated_days"), hours / 16 / 24, 1e-9);
  EXPECT_GT(assumed.at("at_published_speed").at("gpu_hours"), 1.5 * hours);
  EXPECT_NEAR(assumed.at("checkpoint_gib"), 12 * 8'030'261'248.0 / 0x1p30, 1e-6);
  EXPECT_TRUE(contains(succeed(Arguments{"plan"} + question).out,
                       {" days", "GPU-hours", "Nobody has measured this", "--calibrate"}));

  const auto rates = [&](const std::string& device, double gemm, double network) {
    const Json measured{{"device", device},
                        {"dtype", "bfloat16"},
                        {"gemm_flops_per_second", gemm},
                        {"network_bytes_per_second", network}};
    return Arguments{"--calibrate",
                     folder.write("check.json", Json{{"measured", measured}}.dump())};
  };
  const double slow =
      plan(question + rates("NVIDIA H100 80GB HBM3", 330e12, 0)).at("estimated_wps");
  EXPECT_NEAR(slow / assumed.at("estimated_wps").get<double>(), 0.53, 0.04);
  EXPECT_LT(plan(question + rates("NVIDIA H100 80GB HBM3", 330e12, 1e9)).at("estimated_wps"),
            slow / 2);
  EXPECT_TRUE(ends_with_error(run(Arguments{"plan"} + question + rates("cpu", 1e11, 0)), 2,
                              {"a CPU", "H100"}));
  EXPECT_TRUE(
      ends_with_error(run(Arguments{"plan"} + question + rates("cpu", -1, 0)), 2, {"check.json"}));
}

TEST_F(PlanCommand, TakesWhatCheckPrints) {
  const io::Path file = folder.write("check.json", succeed(words("check --json")).out);
  EXPECT_EQ(
      plan({"configs/demo.toml", "--training.mixed_precision_param=bfloat16", "--calibrate", file})
          .at("calibrated"),
      true);
}

TEST_F(PlanCommand, TrainRefusesActivationsThatCannotFit) {
  EXPECT_TRUE(ends_with_error(
      run(train("run", "--training.local_batch_size=100000000 --training.global_batch_size=-1")), 2,
      {"estimated", "GiB", "training.local_batch_size"}));
}

}  // namespace
}  // namespace meshtrain::test
