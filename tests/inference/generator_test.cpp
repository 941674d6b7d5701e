#include "inference/generator.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include "checkpoint/writer.h"
#include "job/format.h"
#include "job/parse.h"
#include "job/resolve.h"
#include "tests/support/parity.h"
#include "tests/support/plain_model.h"
#include "trainer/parallel_model.h"

namespace meshtrain::test {
namespace {

constexpr const char* kGeneratingModel = R"(
model = {dim = 32, n_layers = 3, n_heads = 4, n_kv_heads = 2, ffn_hidden_dim = 40, vocab_size = 53}
training = {seq_len = 16})";

TEST(Generator, WithItsCacheGivesThePlainModelsLogits) {
  for (const job::Override& flag : {job::Override{.key = "model.tie_embeddings", .value = "true"},
                                    job::Override{.key = "model.name", .value = "qwen3"},
                                    job::Override{.key = "model.name", .value = "qwen3_next"},
                                    job::Override{.key = "model.name", .value = "olmo2"},
                                    job::Override{.key = "model.attention_gate", .value = "true"},
                                    job::Override{.key = "model.logit_soft_cap", .value = "1.5"}}) {
    job::Config config = job::parse_config(kGeneratingModel, "the test", {flag});
    const job::StepSpec step = job::resolve_step(config, 1);
    config.model = step.model.keys;
    parallel::World world;
    trainer::ParallelModel model(step, world, at::kFloat);
    const parallel::FullStateDict weights = random_weights(model.model(), 1);
    parallel::load_full_state_dict(model.sharded().state_dict(), weights);
    const TempFolder folder;
    checkpoint::write_checkpoint(
        {}, checkpoint::CheckpointFolder(folder.path()),
        {.run = {.config = job::to_toml(config)},
         .parts = checkpoint::share_of(model.state_dict(trainer::StateUse::kSave))});

    inference::Generator generator(
        job::StoredWeights::open(folder / "step-0", config.registry, {}));
    const at::Tensor logits = at::cat({generator.feed({0, 1, 2}), generator.feed({3}),
                                       generator.feed({4, 5}), generator.feed({6})});
    EXPECT_TRUE(close(
        logits, plain_logits(step.model, weights, at::arange(7, at::kLong).unsqueeze(0))[0], 1e-5));
  }
}

TEST(Sampling, FollowsTemperatureAndTopP) {
  const at::Tensor logits = at::arange(1, 5, at::kFloat).log();  // 10%, 20%, 30% and 40%
  const auto expect_shares = [&](inference::Sampling sampling,
                                 const std::vector<double>& expected) {
    std::mt19937_64 random(logits.numel());
    std::vector<double> shares(4);
    for (int i = 0; i < 4000; ++i)
      shares.at(inference::sample_token(logits, sampling, random)) += 1.0 / 4000;
    for (size_t i = 0; i < shares.size(); ++i)
      EXPECT_NEAR(shares[i], expected[i], expected[i] == 0 ? 0 : 0.025);
  };
  expect_shares({}, {0.1, 0.2, 0.3, 0.4});
  expect_shares({.temperature = 0}, {0, 0, 0, 1});
  expect_shares({.temperature = 0.5}, {1 / 30.0, 4 / 30.0, 9 / 30.0, 16 / 30.0});
  expect_shares({.top_p = 0.6}, {0, 0, 3 / 7.0, 4 / 7.0});
  expect_shares({.top_p = 0}, {0, 0, 0, 1});
}

}  // namespace
}  // namespace meshtrain::test
