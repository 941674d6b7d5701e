#include "inference/generator.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include "checkpoint/writer.h"
#include "tests/support/parity.h"
#include "tests/support/plain_model.h"
#include "trainer/config/format.h"

namespace meshtrain::test {
namespace {

TEST(Generator, WithItsCacheGivesThePlainModelsLogits) {
  for (const char* flags : {"--model.tie_embeddings", "--model.name=qwen3"}) {
    const trainer::Config config = small_config("fsdp=1", flags);
    parallel::World world;
    trainer::Engine engine(config, world, at::kFloat);
    const parallel::FullStateDict weights = random_weights(engine.model(), 1);
    parallel::load_full_state_dict(engine.sharded().state_dict(), weights);
    const TempFolder folder;
    checkpoint::write_checkpoint({}, checkpoint::CheckpointFolder(folder.path()),
                                 {.run = {.config = trainer::to_toml(config)},
                                  .parts = checkpoint::share_of(engine.state_dict(
                                      trainer::StateParts::kModel, trainer::StateUse::kSave))});

    checkpoint::Reader reader(folder / "step-0");
    inference::Generator generator(reader);
    const at::Tensor logits = at::cat({generator.feed({0, 1, 2}), generator.feed({3}),
                                       generator.feed({4, 5}), generator.feed({6})});
    EXPECT_TRUE(close(logits,
                      plain_logits(config.model, weights, at::arange(7, at::kLong).unsqueeze(0))[0],
                      1e-5));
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
