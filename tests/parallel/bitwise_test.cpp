#include <sstream>

#include "device/threads.h"
#include "tests/support/parity.h"
#include "tests/support/ranks.h"

namespace meshtrain::test {
namespace {

/// Some steps from random weights, with a validation after them.
struct ExactRun {
  ExactRun(const trainer::Config& config, parallel::World& world, at::ScalarType dtype,
           const ChangeWeights& change = {}, int steps = 3) {
    trainer::Engine engine(config, world, dtype);
    weights = random_weights(engine.model(), config.debug.seed);
    if (change) change(weights);
    for (const auto& [name, own] : engine.sharded().state_dict())
      own.local().copy_(own_part(weights.at(name), own));
    engine.sharded().weights_loaded();
    trainer::StepRequest request{.sources = {"even", "odd"}};
    for (const int64_t sample : engine.step_batches().own_samples())
      request.own_sources.push_back(sample % 2);
    for (int step = 1; step <= steps; ++step) {
      const at::Tensor samples = random_samples(config, step);
      samples[0].slice(0, -2).fill_(-1);
      last = engine.compute_gradients(reader_of(samples), {}, request);
      figures.insert(figures.end(), {last.loss, last.grad_norm, last.source_losses["even"],
                                     last.source_losses["odd"], last.loss_terms["z_loss"]});
      for (const parallel::ShardedParameter& own : engine.sharded().parameters()) {
        state.insert_or_assign("gradient/" + own.parameter->name(),
                               own.gradient.with_local(own.gradient.local().clone()));
      }
      engine.update(step, last);
    }
    trainer::Config validating = config;
    validating.validation.seq_len = config.training.seq_len;
    const int64_t odd_count = std::max<int64_t>(1, config.training.global_batch_size - 1);
    figures.push_back(
        engine.evaluate(trainer::Batches::of_validation(validating, world.rank(), odd_count),
                        reader_of(random_samples(config, 0))));
    state.merge(
        engine.state_dict(trainer::StateParts::kModelAndOptimizer, trainer::StateUse::kLoad));
  }

  void expect_bits_of(const ExactRun& one_rank) const {
    EXPECT_EQ(bytes_of(figures), bytes_of(one_rank.figures));
    for (const auto& [name, own] : state)
      EXPECT_TRUE(identical(own.local(), own_part(one_rank.state.at(name).local(), own))) << name;
  }

  parallel::FullStateDict weights;  ///< at the start
  trainer::StepTotals last;
  std::vector<double> figures;
  parallel::StateDict state;
};

class DrawnFlags {
 public:
  explicit DrawnFlags(Random& random) : random_(&random) {}

  template <class T>
  T draw(const char* key, std::initializer_list<T> choices) {
    const T choice = random_->pick<T>(choices);
    text_ << " --" << key << "=" << choice;
    return choice;
  }
  [[nodiscard]] std::string text() const { return text_.str(); }

 private:
  Random* random_;
  std::ostringstream text_;
};

trainer::Layout draw_exact_layout(Random& random, int ranks) {
  trainer::Layout layout;
  layout.tp = std::gcd(ranks, random.pick<int>({1, 1, 2, 2, 4, 8}));
  ranks /= layout.tp;
  for (const int factor : {2, 2, 2, 3}) {
    if (ranks % factor != 0) continue;
    *random.pick<int*>({&layout.pp, &layout.ddp, &layout.fsdp}) *= factor;
    ranks /= factor;
  }
  return layout;
}

/// What decides the run.
std::string draw_exact_run(Random& random, const trainer::Layout& layout, int samples) {
  DrawnFlags flags(random);
  const int kv_heads = flags.draw("model.n_kv_heads", {layout.tp, 2 * layout.tp, 3 * layout.tp, 8});
  flags.draw("model.n_heads", {kv_heads, 2 * kv_heads});
  flags.draw("model.n_layers", {std::max(1, (2 * layout.pp) - 2)});
  if (flags.draw<std::string>("model.name", {"llama3", "mistral", "qwen2", "qwen3"}) != "qwen2")
    flags.draw("model.attention_bias", {"false", "true"});
  for (const char* key : {"model.mlp_bias", "model.tie_embeddings", "model.document_mask"})
    flags.draw(key, {"false", "true"});
  // Some of the sizes span several of the GEMM's blocks, or of the runs of tokens.
  const bool is_long = flags.draw("training.seq_len", {8, 8, 24, 24, 72, 72, 520}) > 500;
  flags.draw("model.sliding_window", {0, 0, 10});
  flags.draw("model.dim", {7, 16, 31, is_long ? 13 : 70});
  flags.draw("model.head_dim", {4, 6, is_long ? 2 : 22});
  flags.draw("model.ffn_hidden_dim", {2, 17, 32, is_long ? 5 : 1100});
  flags.draw("model.vocab_size", {3, 9, 64, 101, 9001});
  flags.draw("training.z_loss", {0.0, 0.01});
  flags.draw("optimizer.name", {"AdamW", "Muon"});
  flags.draw("optimizer.groups",
             {"[]", "[]", "[{match='*.wk.*',frozen=true}]", "[{match='tok_*',frozen=true}]"});
  return concat(flags.text(), " --training.bitwise --optimizer.lr=0.01 --optimizer.eps=1e-8",
                " --model.eos_id=1 --training.global_batch_size=", samples,
                " --debug.seed=", random.between(0, 1000));
}

/// What must not change it.
std::string draw_execution(Random& random, int samples_of_rank) {
  DrawnFlags flags(random);
  const int local = flags.draw("training.local_batch_size", {1, samples_of_rank, samples_of_rank});
  flags.draw("parallelism.pipeline_parallel_microbatch_size", {1, 1, local});
  flags.draw("validation.local_batch_size", {1, 2, 8});
  flags.draw("parallelism.pipeline_parallel_schedule",
             {"GPipe", "1F1B", "Interleaved1F1B", "ZBVZeroBubble"});
  flags.draw("parallelism.fsdp_reshard_after_forward", {"default", "always", "never"});
  flags.draw("activation_checkpoint.mode", {"none", "full", "selective"});
  flags.draw("activation_checkpoint.selective_ac_option", {"op", "2"});
  for (const char* key : {"parallelism.fsdp_prefetch", "parallelism.disable_loss_parallel",
                          "parallelism.enable_async_tensor_parallel"})
    flags.draw(key, {"false", "true"});
  return flags.text();
}

class BitwiseMeshes : public testing::TestWithParam<std::tuple<int, LocalTransport>> {};

// MESHTRAIN_TEST_CASES sets the number of cases.
TEST_P(BitwiseMeshes, HaveTheBitsOfOneRank) {
  const auto [ranks, transport] = GetParam();
  const auto body = [](parallel::World& world) {
    Random random(world.size());
    for (int i = 0; i < repetitions("MESHTRAIN_TEST_CASES", 6) && !HasFailure(); ++i) {
      const trainer::Layout layout = draw_exact_layout(random, world.size());
      const std::string degrees = world.size() == 1 ? "fsdp=1" : layout.describe();
      const int each = random.between(1, 3);
      const std::string run = draw_exact_run(random, layout, each * layout.data_parallel());
      const std::string here = draw_execution(random, each);
      const std::string there = draw_execution(random, each * layout.data_parallel());
      const at::ScalarType dtype = i % 2 == 0 ? at::kFloat : at::kBFloat16;
      SCOPED_TRACE(concat(degrees, " in ", dtype, run, here, "\nagainst", there));
      parallel::World alone;
      device::set_thread_count(1);
      const ExactRun one_rank(small_config("fsdp=1", run + there), alone, dtype);
      device::set_thread_count(random.between(1, world.size() > 2 ? 2 : 7));
      ExactRun(small_config(degrees, run + here), world, dtype).expect_bits_of(one_rank);
    }
  };
  on_ranks(ranks, body, transport);
}

INSTANTIATE_TEST_SUITE_P(Ranks, BitwiseMeshes,
                         testing::Values(std::tuple(1, LocalTransport::kSharedMemory),
                                         std::tuple(2, LocalTransport::kGloo),
                                         std::tuple(3, LocalTransport::kSharedMemory),
                                         std::tuple(4, LocalTransport::kSharedMemory),
                                         std::tuple(6, LocalTransport::kGloo),
                                         std::tuple(8, LocalTransport::kSharedMemory)),
                         [](const auto& test) { return concat(std::get<0>(test.param)); });

TEST(BitwiseMode, MatchesThePlainModel) {
  on_ranks(4, [](parallel::World& world) {
    for (const char* layout : {"fsdp=2,tp=2", "pp=2,ddp=2"}) {
      for (const char* flags :
           {"--model.name=qwen3 --model.tie_embeddings --training.z_loss=0.1 "
            "--training.seq_len=520",
            "--model.attention_bias --model.mlp_bias --optimizer.name=Muon --optimizer.lr=0.1"}) {
        SCOPED_TRACE(concat(layout, " ", flags));
        expect_parity(small_config(layout, concat("--training.bitwise ", flags)), world);
      }
    }
  });
}

TEST(BitwiseMode, ARareTokensTinyGradientKeepsItsAccuracy) {
  // Large logits, so that tokens that are never targets have probabilities far below 1e-12.
  const ChangeWeights sharpen = [](parallel::FullStateDict& weights) {
    weights.at("output.weight").mul_(12);
  };
  const std::string flags = "--model.vocab_size=2000 --training.seq_len=4";
  parallel::World alone;
  const auto rows_with = [&](const std::string& mode) {
    const ExactRun run(small_config("fsdp=1", flags + mode), alone, at::kFloat, sharpen, 1);
    return run.state.at("gradient/output.weight").local().to(at::kDouble);
  };
  const at::Tensor usual = rows_with("");
  const at::Tensor size = usual.abs().amax(1);
  const at::Tensor error = rows_with(" --training.bitwise").sub(usual).abs().amax(1).div(size);
  const at::Tensor tiny = size.gt(1e-18).logical_and(size.lt(1e-12));
  ASSERT_GT(tiny.sum().item<int64_t>(), 10);
  EXPECT_LT(error.masked_select(size.gt(1e-18)).max().item<double>(), 1e-4);
}

TEST(BitwiseMode, AGradientOutsideTheRangeIsComputedAgainAndExactly) {
  on_ranks(4, [](parallel::World& world) {
    for (const double factor : {1e9, 1e-12}) {
      const ChangeWeights scale = [&](parallel::FullStateDict& weights) {
        weights.at("norm.weight").mul_(factor);
      };
      const std::string flags = "--training.global_batch_size=4";
      parallel::World alone;
      const ExactRun usual(small_config("fsdp=1", flags), alone, at::kFloat, scale, 1);
      const std::string exact = flags + " --training.bitwise";
      const ExactRun one_rank(small_config("fsdp=1", exact), alone, at::kFloat, scale, 1);
      EXPECT_TRUE(one_rank.last.rerun_for.has_value());
      for (const auto& [name, gradient] : usual.state) {
        if (!name.starts_with("gradient/")) continue;
        EXPECT_TRUE(close(one_rank.state.at(name).local(), gradient.local(), 2e-5)) << name;
      }
      for (const char* layout : {"fsdp=2,tp=2", "pp=2,ddp=2"})
        ExactRun(small_config(layout, exact), world, at::kFloat, scale, 1).expect_bits_of(one_rank);
    }
  });
}

TEST(BitwiseMode, AGradientThatIsNotFiniteReachesEveryRanksNorm) {
  on_ranks(2, [](parallel::World& world) {
    // Only one rank reads this row, and only the other's gradients count for the norm.
    const trainer::Config config =
        small_config("ddp=2", "--training.bitwise --model.vocab_size=5000");
    const auto token = random_samples(config, 1)[3][0].item<int64_t>();
    const ChangeWeights spoil = [&](parallel::FullStateDict& weights) {
      weights.at("tok_embeddings.weight")[token].fill_(NAN);
    };
    const ExactRun run(config, world, at::kFloat, spoil, 1);
    EXPECT_TRUE(std::isnan(run.last.grad_norm));
    EXPECT_FALSE(run.last.rerun_for.has_value());
  });
}

}  // namespace
}  // namespace meshtrain::test
