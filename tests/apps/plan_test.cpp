#include <nlohmann/json.hpp>

#include "diagnostics/text.h"
#include "tests/support/program.h"
#include "trainer/setup/layout.h"
#include "trainer/step/axes.h"

namespace meshtrain::test {
namespace {

using Json = nlohmann::json;

Json plan(const Arguments& arguments) {
  return Json::parse(succeed(Arguments{"plan", "--json"} + arguments).out);
}

TEST_F(ReferenceRun, PlanReadsTorchtitansConfigsForAnyWorldSize) {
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
    for (const trainer::Axis& axis : trainer::kAxes) {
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

TEST_F(PlanCommand, TrainRefusesActivationsThatCannotFit) {
  EXPECT_TRUE(ends_with_error(
      run(train("run", "--training.local_batch_size=100000000 --training.global_batch_size=-1")), 2,
      {"estimated", "GiB", "training.local_batch_size"}));
}

}  // namespace
}  // namespace meshtrain::test
