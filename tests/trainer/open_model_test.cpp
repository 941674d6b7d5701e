#include "tests/support/open_model.h"

#include "tests/support/parity.h"
#include "tests/support/ranks.h"
#include "trainer/planning/estimate.h"

namespace meshtrain::test {
namespace {

using parallel::FullStateDict;
using trainer::Config;
using trainer::Engine;

Config open_config(const std::string& layout, const std::string& flags = "") {
  return small_config(
      layout, "--model.name=open --optimizer.name=Normed --training.global_batch_size=12 " + flags,
      open_registry());
}

/// With padding, so that samples and ranks have different numbers of targets.
at::Tensor padded_samples(const Config& config, int64_t step) {
  const at::Tensor samples = random_samples(config, step);
  samples[0].slice(0, 5).fill_(-100);
  samples[7].fill_(nn::kNoTarget);
  return samples;
}

/// What "Normed" and the buffer's rule make of the plain gradients.
void apply_plain_update(const Config& config, const OpenResult& plain, double grad_norm,
                        FullStateDict& state, std::map<std::string, double>& norms) {
  for (const auto& [name, gradient] : plain.gradients) {
    const at::Tensor clipped = gradient.mul(config.training.max_norm / grad_norm);
    norms[name] += clipped.norm().item<double>();
    state[name] = state[name].sub(clipped, config.optimizer.lr / (1 + norms[name])).to(at::kFloat);
  }
  state["routed.experts.bias"] = plain.next_bias.to(at::kFloat);
}

void expect_gradients_of(Engine& engine, const OpenResult& plain) {
  for (const parallel::ShardedParameter& sharded : engine.sharded().parameters()) {
    const std::string& name = sharded.parameter->name();
    if (sharded.parameter->is_frozen()) continue;
    const at::Tensor actual = plain.gradients.at(name).clone();
    own_part(actual, sharded.gradient).copy_(sharded.gradient.local().div(plain.targets));
    EXPECT_TRUE(close(actual, plain.gradients.at(name), 2e-5)) << name;
  }
}

void expect_open_parity(const Config& config, parallel::World& world) {
  Engine engine(config, world, at::kFloat);
  engine.sharded().initialize(config.debug.seed);
  FullStateDict state = initial_weights_of_one_rank(config);
  for (const auto& [name, own] : engine.sharded().state_dict()) {
    EXPECT_TRUE(identical(own.local(), own_part(state.at(name), own))) << name;
  }
  std::map<std::string, double> norms;
  for (int64_t step = 1; step <= 2; ++step) {
    const at::Tensor samples = padded_samples(config, step);
    OpenResult plain = plain_open_step(state, samples);
    double squares = 0;
    for (const nn::Parameter* parameter : engine.model().parameters()) {
      if (parameter->is_frozen()) plain.gradients.erase(parameter->name());
    }
    for (const auto& [name, gradient] : plain.gradients)
      squares += gradient.square().sum().item<double>();

    // Validation must count the same targets, and add nothing to the buffer's statistics.
    const trainer::StepTotals totals = engine.compute_gradients(reader_of(samples));
    EXPECT_NEAR(engine.evaluate(engine.step_batches(), reader_of(samples)), plain.loss, 1e-5);
    EXPECT_EQ(totals.targets, plain.targets);
    EXPECT_NEAR(totals.loss, plain.loss, 1e-5);
    EXPECT_NEAR(totals.grad_norm / std::sqrt(squares), 1, 1e-5);
    for (const auto& [field, value] : plain.loss_terms) {
      EXPECT_NEAR(totals.loss_terms.at(field) / value, 1, 1e-5) << field;
    }
    expect_gradients_of(engine, plain);

    engine.update(step, totals);
    ASSERT_GT(totals.grad_norm, config.training.max_norm) << "clipping must be active";
    apply_plain_update(config, plain, std::sqrt(squares), state, norms);
    for (const auto& [name, own] : engine.sharded().state_dict()) {
      const at::Tensor actual = state.at(name).clone();
      own_part(actual, own).copy_(own.local());
      EXPECT_TRUE(close(actual, state.at(name), 2e-6)) << name;
    }
  }
}

void expect_open_parity_on(const std::string& layout, const std::vector<std::string>& variants) {
  on_ranks(trainer::Layout::parse(layout).world_size(), [&](parallel::World& world) {
    for (const std::string& flags : variants) {
      SCOPED_TRACE(flags);
      expect_open_parity(open_config(layout, flags), world);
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
  const Config config = open_config("fsdp=1");
  parallel::World alone;
  Engine engine(config, alone, at::kBFloat16);
  engine.sharded().initialize(0);
  engine.update(1, engine.compute_gradients(reader_of(random_samples(config, 1))));
  for (const parallel::ShardedParameter& sharded : engine.sharded().parameters()) {
    ASSERT_EQ(sharded.compute_copy.defined(), !sharded.parameter->name().ends_with("router"));
    if (!sharded.compute_copy.defined()) continue;
    EXPECT_TRUE(identical(sharded.compute_copy, sharded.weight.local().to(at::kBFloat16)));
  }
}

TEST(OpenModel, AStepWithNoTargetHasNoLoss) {
  const Config config = small_config("fsdp=1");
  parallel::World alone;
  Engine engine(config, alone, at::kFloat);
  engine.sharded().initialize(0);
  const trainer::StepTotals totals =
      engine.compute_gradients(reader_of(random_samples(config, 1).fill_(-100)));
  EXPECT_EQ(totals.targets, 0);
  EXPECT_EQ(totals.loss, 0);
  EXPECT_EQ(totals.grad_norm, 0);
}

TEST(OpenModel, ItsStateHasTheBufferAndNothingForFrozenWeights) {
  parallel::World alone;
  const Engine engine(open_config("fsdp=1"), alone, at::kFloat);
  const parallel::StateDict state =
      engine.state_dict(trainer::StateParts::kModelAndOptimizer, trainer::StateUse::kSave);
  EXPECT_TRUE(state.contains("model/routed.experts.bias"));
  EXPECT_TRUE(state.contains("model/narrow.gate.weight"));
  EXPECT_FALSE(state.contains("optimizer/norms/narrow.gate.weight"));
  EXPECT_EQ(state.at("optimizer/norms/narrow.up.weight").spec().shape(), parallel::Shape{1});
}

TEST(OpenModel, ThePlannerPricesEachKindOfUnitAndNamesTheOneThatItCannot) {
  const Config config = open_config("pp=4");
  const trainer::StepCounts counts = trainer::StepCounts::of(config, at::kFloat);
  ASSERT_EQ(counts.unpriced.size(), 1);
  EXPECT_TRUE(counts.unpriced.contains("routed"));
  // A step has 12 samples of 16 tokens. The streams are 24, 10 and 24 wide.
  EXPECT_EQ(counts.stages[1].sent[trainer::kPp], 12 * 16 * (24 + 10) * 4);
  // One number for each of the two trained weights.
  EXPECT_EQ(counts.stages[1].at_peak[trainer::kOptimizer], 2 * 4);
  EXPECT_TRUE(trainer::StepCounts::at_launch(config, at::kFloat).unpriced.empty());
}

}  // namespace
}  // namespace meshtrain::test
