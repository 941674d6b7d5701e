#include "tests/support/open_model.h"

#include "planner/estimate.h"
#include "tests/support/parity.h"
#include "tests/support/ranks.h"

namespace meshtrain::test {
namespace {

using job::StepSpec;
using parallel::FullStateDict;
using trainer::ParallelModel;

StepSpec open_step(const std::string& layout, const std::string& flags = "") {
  return small_step(
      layout, "--model.name=open --optimizer.name=Normed --training.global_batch_size=12 " + flags,
      open_registry());
}

/// With padding, so that samples and ranks have different numbers of targets.
at::Tensor padded_samples(const StepSpec& spec, int64_t step) {
  const at::Tensor samples = random_samples(spec, step);
  samples[0].slice(0, 5).fill_(-100);
  samples[7].fill_(nn::kNoTarget);
  return samples;
}

/// What "Normed" and the buffer's rule make of the plain gradients.
void apply_plain_update(const StepSpec& spec, const OpenResult& plain, double grad_norm,
                        FullStateDict& state, std::map<std::string, double>& norms) {
  for (const auto& [name, gradient] : plain.gradients) {
    const at::Tensor clipped = gradient.mul(spec.optimizer.keys.max_norm / grad_norm);
    norms[name] += clipped.norm().item<double>();
    state[name] =
        state[name].sub(clipped, spec.optimizer.keys.lr / (1 + norms[name])).to(at::kFloat);
  }
  state["routed.experts.bias"] = plain.next_bias.to(at::kFloat);
}

void expect_gradients_of(ParallelModel& model, const OpenResult& plain) {
  for (const parallel::ShardedParameter& sharded : model.sharded().parameters()) {
    const std::string& name = sharded.parameter->name();
    if (sharded.parameter->is_frozen()) continue;
    const at::Tensor actual = plain.gradients.at(name).clone();
    own_part(actual, sharded.gradient).copy_(sharded.gradient.local().div(plain.targets));
    EXPECT_TRUE(close(actual, plain.gradients.at(name), 2e-5)) << name;
  }
}

void expect_open_parity(const StepSpec& spec, parallel::World& world) {
  ParallelModel model(spec, world, at::kFloat);
  trainer::Optimizer optimizer(model);
  model.sharded().initialize(spec.compute.seed);
  FullStateDict state = initial_weights_of_one_rank(spec);
  for (const auto& [name, own] : model.sharded().state_dict()) {
    EXPECT_TRUE(identical(own.local(), own_part(state.at(name), own))) << name;
  }
  std::map<std::string, double> norms;
  for (int64_t step = 1; step <= 2; ++step) {
    const at::Tensor samples = padded_samples(spec, step);
    OpenResult plain = plain_open_step(state, samples);
    double squares = 0;
    for (const nn::Parameter* parameter : model.model().parameters()) {
      if (parameter->is_frozen()) plain.gradients.erase(parameter->name());
    }
    for (const auto& [name, gradient] : plain.gradients)
      squares += gradient.square().sum().item<double>();

    // Validation must count the same targets, and add nothing to the buffer's statistics.
    const report::Stats stats = model.forward_backward(batch_of(model, samples));
    EXPECT_NEAR(model.evaluate(batch_of(model, samples)).mean(), plain.loss, 1e-5);
    EXPECT_EQ(stats.targets, plain.targets);
    EXPECT_NEAR(stats.loss, plain.loss, 1e-5);
    EXPECT_NEAR(stats.grad_norm / std::sqrt(squares), 1, 1e-5);
    for (const auto& [field, value] : plain.loss_terms) {
      EXPECT_NEAR(value_of(stats, field) / value, 1, 1e-5) << field;
    }
    expect_gradients_of(model, plain);

    optimizer.step(step, spec.optimizer.keys.lr, stats);
    ASSERT_GT(stats.grad_norm, spec.optimizer.keys.max_norm) << "clipping must be active";
    apply_plain_update(spec, plain, std::sqrt(squares), state, norms);
    for (const auto& [name, own] : model.sharded().state_dict()) {
      const at::Tensor actual = state.at(name).clone();
      own_part(actual, own).copy_(own.local());
      EXPECT_TRUE(close(actual, state.at(name), 2e-6)) << name;
    }
  }
}

void expect_open_parity_on(const std::string& layout, const std::vector<std::string>& variants) {
  on_ranks(job::Layout::parse(layout).world_size(), [&](parallel::World& world) {
    for (const std::string& flags : variants) {
      SCOPED_TRACE(flags);
      expect_open_parity(open_step(layout, flags), world);
    }
  });
}

constexpr const char* kFull = "--activation_checkpoint.mode=full";
constexpr const char* kByOperation =
    "--activation_checkpoint.mode=selective --activation_checkpoint.selective_ac_option=op";
constexpr const char* kFrozenEnds = "--model.frozen_ends";

TEST(OpenModel, OneRank) {
  expect_open_parity_on("fsdp=1", {"", kFull, kByOperation, kFrozenEnds});
}

TEST(OpenModel, UnevenShards) {
  expect_open_parity_on("fsdp=3", {kFull, "--parallelism.fsdp_reshard_after_forward=always"});
}

TEST(OpenModel, ReplicasAndContext) { expect_open_parity_on("ddp=2,cp=2", {kByOperation}); }

TEST(OpenModel, AStageForEachUnit) { expect_open_parity_on("pp=4", {"", kFrozenEnds}); }

TEST(OpenModel, ThreeAxes) {
  expect_open_parity_on("pp=2,fsdp=2,tp=2",
                        {kFull, "--parallelism.pipeline_parallel_schedule=ZBVZeroBubble",
                         "--parallelism.enable_async_tensor_parallel --model.frozen_ends"});
}

TEST(OpenModel, MixedPrecisionKeepsTheRouterInFloat32AndRefreshesTheRest) {
  const StepSpec spec = open_step("fsdp=1");
  parallel::World alone;
  ParallelModel model(spec, alone, at::kBFloat16);
  trainer::Optimizer optimizer(model);
  model.sharded().initialize(0);
  optimizer.step(1, spec.optimizer.keys.lr,
                 model.forward_backward(batch_of(model, random_samples(spec, 1))));
  for (const parallel::ShardedParameter& sharded : model.sharded().parameters()) {
    ASSERT_EQ(sharded.compute_copy.defined(), !sharded.parameter->name().ends_with("router"));
    if (!sharded.compute_copy.defined()) continue;
    EXPECT_TRUE(identical(sharded.compute_copy, sharded.weight.local().to(at::kBFloat16)));
  }
}

TEST(OpenModel, AStepWithNoTargetHasNoLoss) {
  const StepSpec spec = small_step("fsdp=1");
  parallel::World alone;
  ParallelModel model(spec, alone, at::kFloat);
  model.sharded().initialize(0);
  const report::Stats stats =
      model.forward_backward(batch_of(model, random_samples(spec, 1).fill_(-100)));
  EXPECT_EQ(stats.targets, 0);
  EXPECT_EQ(stats.loss, 0);
  EXPECT_EQ(stats.grad_norm, 0);
}

TEST(OpenModel, ItsStateHasTheBufferAndNothingForFrozenWeights) {
  parallel::World alone;
  ParallelModel model(open_step("fsdp=1"), alone, at::kFloat);
  parallel::StateDict state = model.state_dict(trainer::StateUse::kSave);
  state.merge(trainer::Optimizer(model).state_dict(trainer::StateUse::kSave));
  EXPECT_TRUE(state.contains("model/routed.experts.bias"));
  EXPECT_TRUE(state.contains("model/narrow.gate.weight"));
  EXPECT_FALSE(state.contains("optimizer/norms/narrow.gate.weight"));
  EXPECT_EQ(state.at("optimizer/norms/narrow.up.weight").spec().shape(), parallel::Shape{1});
}

TEST(OpenModel, ThePlannerPricesEachKindOfUnitAndNamesTheOneThatItCannot) {
  const StepSpec spec = open_step("pp=4");
  const planner::StepCounts counts =
      planner::StepCounts::of(spec, at::kFloat, planner::UnitCode::kAlwaysRun);
  ASSERT_EQ(counts.uncosted.size(), 1);
  EXPECT_TRUE(counts.uncosted.contains("routed"));
  // A step has 12 samples of 16 tokens. The streams are 24, 10 and 24 wide.
  EXPECT_EQ(counts.stages[1].sent[report::kPp], 12 * 16 * (24 + 10) * 4);
  // One number for each of the two trained weights.
  EXPECT_EQ(counts.stages[1].at_peak[planner::kOptimizer], 2 * 4);
  EXPECT_TRUE(planner::StepCounts::of(spec, at::kFloat, planner::UnitCode::kRunIfDeclared)
                  .uncosted.empty());
}

}  // namespace
}  // namespace meshtrain::test
