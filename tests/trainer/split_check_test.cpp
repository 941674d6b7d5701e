// A user's model that is another model on some mesh is refused there.

#include "trainer/split_check.h"

#include <ATen/ops/dropout.h>
#include <ATen/ops/rand_like.h>

#include "apps/train/race/lineup.h"
#include "inference/generator.h"
#include "job/resolve.h"
#include "models/decoder.h"
#include "models/families.h"
#include "nn/nn.h"
#include "parallel/tensor/styles.h"
#include "tests/support/parity.h"
#include "tests/support/program.h"
#include "tests/support/ranks.h"
#include "trainer/train.h"

namespace meshtrain::test {
namespace {

/// Each token gets the row of the one before it in its sample.
at::Tensor previous_tokens(const at::Tensor& rows, int64_t samples) {
  const at::Tensor shifted = rows.view({samples, -1, rows.size(1)}).roll(1, 1);
  shifted.select(1, 0).zero_();
  return shifted.flatten(0, 1);
}

/// Attention, and a feed-forward that does what `model.trick` names.
struct TrickBlock final : nn::Unit {
  TrickBlock(nn::Module& model, const models::common::BlockSettings& settings, std::string own)
      : Unit(model, concat("layers.", settings.layer)),
        trick(std::move(own)),
        attention(*this, settings),
        up(*this, "up", settings.sizes.dim, 8, nn::Init::normal(0.2)),
        down(*this, "down", 8, settings.sizes.dim, nn::Init::normal(0.2)) {}

  at::Tensor forward(nn::Tape& tape, const at::Tensor& stream) override {
    const int64_t samples = tape.batch().tokens.size(0);
    at::Tensor x = stream.add(attention.forward(tape, stream));
    if (trick == "shift") x = x.add(previous_tokens(x, samples).mul(tape.use(*gate.weight)));
    if (trick == "cumsum") x = x.add(x.cumsum(0), 0.01);
    if (trick == "reshape") x = x.view({-1, tape.batch().tokens.size(1), x.size(1)}).flatten(0, 1);
    if (trick == "loss") spread.add(tape, x.mean(0).square().sum().mul(x.size(0)));
    if (trick == "dropout") {
      x = at::dropout(x, 0.5, tape.wants_gradients());
      x = x.mul(at::rand_like(x).mul(2));
    }
    at::Tensor hidden = up.forward(tape, x).tanh();
    if (trick == "inner_shift") hidden = hidden.add(previous_tokens(hidden, samples));
    return down.forward(tape, hidden, x);
  }

  struct Gate final : nn::Module {
    explicit Gate(nn::Module& block) : Module(block, "gate") {}
    nn::Parameter* weight = &add_parameter("weight", {1}, nn::Init::zeros());
  };

  std::string trick;
  models::common::Attention attention;
  nn::Linear up;
  nn::Linear down;
  Gate gate{*this};
  nn::LossTerm spread{*this, "spread_loss", 0.1};
};

struct TrickInput final : nn::Unit {
  TrickInput(nn::Module& model, const models::ModelSizes& sizes)
      : Unit(model, "input"),
        embedding(*this, "embedding", sizes.vocab_size, sizes.dim, nn::Init::normal(1)) {}
  at::Tensor forward(nn::Tape& tape, const at::Tensor& /*stream*/) override {
    return embedding.forward(tape);
  }
  nn::Embedding embedding;
};

struct TrickOutput final : nn::Unit {
  TrickOutput(nn::Module& model, const models::ModelSizes& sizes)
      : Unit(model, "output"),
        shifts(sizes.own.text("trick") == "head_shift"),
        head(*this, "head", sizes.dim, sizes.vocab_size, nn::Init::normal(0.2)) {}
  at::Tensor forward(nn::Tape& tape, const at::Tensor& stream) override {
    return head.forward(tape, shifts ? stream.add(previous_tokens(stream, 1)) : stream);
  }
  bool shifts;
  nn::LmHead head;
};

/// Only the second of its two blocks has the trick. "copy" is a built-in family under another name.
job::Registry trick_registry() {
  const auto build = [](const models::ModelSizes& sizes, nn::AttentionBackend backend) {
    auto model = std::make_unique<nn::Model>(sizes.dim);
    model->add_unit<TrickInput>(sizes);
    for (const int64_t layer : {0, 1}) {
      const models::common::BlockSettings settings{sizes, nn::Init::normal(0.1),
                                                   models::common::rope_of(sizes), backend, layer};
      model->add_unit<TrickBlock>(settings, layer == 1 ? sizes.own.text("trick") : "");
    }
    model->add_unit<TrickOutput>(sizes);
    return model;
  };
  const auto plan = [](const models::ModelSizes& sizes) -> parallel::Plan {
    return {
        {"input.embedding", parallel::vocabulary_parallel_embedding()},
        {"layers.*.attention.wq", parallel::colwise()},
        {"layers.*.attention.w[kv]", parallel::key_value_heads(models::common::heads_of(sizes))},
        {"layers.*.attention.core", parallel::split_heads()},
        {"layers.*.attention.wo", parallel::rowwise()},
        {"layers.*.gate", parallel::sequence_parallel()},
        {"layers.*.up", parallel::colwise()},
        {"layers.*.down", parallel::rowwise()},
        {"output.head", parallel::vocabulary_parallel_loss()}};
  };
  models::Family copy = models::mixtral::family();
  copy.name = "copy";
  return {.families = {
              {.name = "tricky", .build = build, .plan = plan, .keys = {{"trick", "none"}}}, copy}};
}

job::StepSpec trick_step(const std::string& layout, const std::string& trick) {
  return small_step(layout, "--model.name=tricky --model.trick=" + trick, trick_registry());
}

TEST(SplitCheck, AModelThatMixesTokensIsRefusedOnTheAxesThatWouldChangeIt) {
  on_ranks(4, [](parallel::World& world) {
    for (const std::string layout : {"fsdp=2,tp=2", "pp=2,cp=2"}) {
      const auto start = [&](const char* trick) {
        return [&, trick] {
          const trainer::ParallelModel model(trick_step(layout, trick), world, at::kFloat);
        };
      };
      const bool by_context = layout == "pp=2,cp=2";
      for (const char* trick : {"shift", "cumsum", "loss"})
        EXPECT_TRUE(refuses(start(trick), {"tricky", layout, "layers.1", "mixes tokens"})) << trick;
      EXPECT_TRUE(refuses(start("head_shift"), {"unit output"}));
      start("none")();
      start("dropout")();
      // Between a colwise and a rowwise layer, a tensor-parallel rank has all tokens.
      if (by_context) {
        EXPECT_TRUE(refuses(start("inner_shift"), {"layers.1"}));
      } else {
        start("inner_shift")();
        EXPECT_TRUE(refuses(start("reshape"), {"layers.1 fails", "shape"}));
      }
    }
    const trainer::ParallelModel whole_samples(trick_step("pp=2,fsdp=2", "shift"), world,
                                               at::kFloat);
    // Without its declared support, a built-in family is checked too, and must pass.
    job::StepSpec copy =
        small_step("cp=2,tp=2,ep=2", "--model.name=copy --training.z_loss=0.1", trick_registry());
    copy.model.support = {};
    trainer::check_split_is_same_model(copy, world, at::kCPU);
  });
}

class TrickRun : public testing::Test {
 protected:
  [[nodiscard]] job::Config config_of(const std::string& trick) const {
    job::Config config =
        small_config("fsdp=1", "--model.name=tricky --model.vocab_size=257 --model.trick=" + trick,
                     trick_registry());
    config.run = {.dump_folder = folder / trick, .steps = 2};
    config.compute.device = job::DeviceKind::kCpu;
    config.compute.peak_flops = 1e11;
    config.compute.mixed_precision_param = at::kFloat;
    config.data.dataset_path = folder.write("text.txt", std::string(200, 'a') + "and more");
    config.data.token_cache = folder / "tokens";
    return config;
  }
  static void train_here(const job::Config& config) {
    parallel::World alone;
    ASSERT_EQ(trainer::train(job::resolve_job(config, 1), alone, {at::kCPU, 1}, {}), 0);
  }

  TempFolder folder;
};

TEST_F(TrickRun, ComparedLayoutsRunInFloat32AndWithoutDropout) {
  job::Config noisy = config_of("dropout");
  noisy.compute.mixed_precision_param = at::kBFloat16;
  noisy.compute.cpu_bfloat16 = job::Switch::kOn;
  app::Lineup lineup(noisy, {"training.local_batch_size", "activation_checkpoint.mode"}, {});
  lineup.add({app::LayoutOption::parse("fsdp=1")});
  train_here(lineup.entries().at(0).config);
  job::Config plain = config_of("none");
  plain.metrics.log_freq = 1;
  train_here(plain);
  expect_same_run(read_metrics(folder / "dropout/one-rank"), read_metrics(folder / "none"), 0);
  train_here(config_of("dropout"));
  EXPECT_NE(read_metrics(folder / "dropout").back().at("loss"),
            read_metrics(folder / "none").back().at("loss"));
}

TEST_F(TrickRun, GenerationSeesTheTokensBeforeOutsideOfAttentionToo) {
  train_here(config_of("inner_shift"));
  const job::StoredWeights weights =
      job::StoredWeights::open(folder / "inner_shift/checkpoint/step-2",
                               job::Registry::built_in().with(trick_registry()), {});
  inference::Generator in_turn(weights);
  in_turn.feed({5, 6});
  EXPECT_TRUE(
      close(in_turn.feed({7}), inference::Generator(weights).feed({5, 6, 7}).slice(0, 2), 1e-5));
}

}  // namespace
}  // namespace meshtrain::test
