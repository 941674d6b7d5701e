#include <sstream>

#include "device/threads.h"
#include "tests/support/parity.h"
#include "tests/support/ranks.h"
#include "trainer/bitwise.h"
#include "trainer/evaluator.h"

namespace meshtrain::test {
namespace {

/// Some steps from random weights, with a validation after them.
struct ExactRun {
  ExactRun(const job::StepSpec& spec, parallel::World& world, at::ScalarType dtype,
           const ChangeWeights& change = {}, int steps = 3) {
    trainer::ParallelModel model(spec, world, dtype);
    weights = random_weights(model.model(), spec.compute.seed);
    if (change) change(weights);
    for (const auto& [name, own] : model.sharded().state_dict())
      own.local().copy_(own_part(weights.at(name), own));
    model.sharded().weights_loaded();
    trainer::Optimizer optimizer(model);
    for (int step = 1; step <= steps; ++step) {
      const at::Tensor samples = random_samples(spec, step);
      samples[0].slice(0, -2).fill_(-1);
      data::Batch batch = batch_of(model, samples);
      batch.source_names = {"even", "odd"};
      for (int64_t row = 0; row < batch.spec.rows(); ++row)
        batch.source_of_row.push_back(batch.spec.sample_in_row(row) % 2);
      last = model.forward_backward(batch);
      figures.insert(figures.end(), {last.loss, last.grad_norm});
      for (const char* name : {"loss/even", "loss/odd", "z_loss"})
        figures.push_back(last.value(name).value_or(0));
      for (const parallel::ShardedParameter& own : model.sharded().parameters()) {
        state.insert_or_assign("gradient/" + own.parameter->name(),
                               own.gradient.with_local(own.gradient.local().clone()));
      }
      optimizer.step(step, spec.optimizer.keys.lr, last);
    }
    const int64_t odd_count = std::max<int64_t>(1, spec.mesh.batch.global - 1);
    figures.push_back(trainer::evaluate_samples(model, odd_count,
                                                reader_of(random_samples(spec, 0)),
                                                std::rethrow_exception)
                          .mean());
    state.merge(model.state_dict(trainer::StateUse::kLoad));
    state.merge(optimizer.state_dict(trainer::StateUse::kLoad));
  }

  void expect_bits_of(const ExactRun& one_rank) const {
    EXPECT_EQ(bytes_of(figures), bytes_of(one_rank.figures));
    for (const auto& [name, own] : state)
      EXPECT_TRUE(identical(own.local(), own_part(one_rank.state.at(name).local(), own))) << name;
  }

  parallel::FullStateDict weights;  ///< at the start
  report::Stats last;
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

job::Layout draw_exact_layout(Random& random, int ranks) {
  job::Layout layout;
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
std::string draw_exact_run(Random& random, const job::Layout& layout, int samples) {
  DrawnFlags flags(random);
  const int kv_heads = flags.draw("model.n_kv_heads", {layout.tp, 2 * layout.tp, 3 * layout.tp, 8});
  flags.draw("model.n_heads", {kv_heads, 2 * kv_heads});
  flags.draw("model.n_layers", {std::max(1, (2 * layout.pp) - 2)});
  if (flags.draw<std::string>("model.name", {"llama3", "mistral", "qwen2", "qwen3"}) != "qwen2")
    flags.draw("model.attention_bias", {"false", "true"});
  for (const char* key : {"model.mlp_bias", "model.tie_embeddings", "model.document_mask"})
    flags.draw(key, {"false", "true"});
  flags.draw("model.activation", {"swiglu", "geglu", "clamped_swiglu"});
  flags.draw("model.norm_position", {"before", "after", "around"});
  flags.draw("model.zero_centered_norms", {"false", "true"});
  flags.draw("model.rope_pattern", {"R", "NR"});
  for (const char* key : {"model.embedding_scale", "model.residual_scale", "model.logit_divisor"})
    flags.draw(key, {1.0, 1.3});
  flags.draw("model.logit_soft_cap", {0.0, 1.5});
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
      const job::Layout layout = draw_exact_layout(random, world.size());
      const std::string degrees = world.size() == 1 ? "fsdp=1" : layout.describe();
      const int each = random.between(1, 3);
      const std::string run = draw_exact_run(random, layout, each * layout.data_parallel());
      const std::string here = draw_execution(random, each);
      const std::string there = draw_execution(random, each * layout.data_parallel());
      const at::ScalarType dtype = i % 2 == 0 ? at::kFloat : at::kBFloat16;
      SCOPED_TRACE(concat(degrees, " in ", dtype, run, here, "\nagainst", there));
      parallel::World alone;
      device::set_thread_count(1);
      const ExactRun one_rank(small_step("fsdp=1", run + there), alone, dtype);
      device::set_thread_count(random.between(1, world.size() > 2 ? 2 : 7));
      ExactRun(small_step(degrees, run + here), world, dtype).expect_bits_of(one_rank);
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
        expect_parity(small_step(layout, concat("--training.bitwise ", flags)), world);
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
    const ExactRun run(small_step("fsdp=1", flags + mode), alone, at::kFloat, sharpen, 1);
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
      const ExactRun usual(small_step("fsdp=1", flags), alone, at::kFloat, scale, 1);
      const std::string exact = flags + " --training.bitwise";
      const ExactRun one_rank(small_step("fsdp=1", exact), alone, at::kFloat, scale, 1);
      EXPECT_TRUE(one_rank.last.warnings.contains(trainer::kRerunWarning));
      for (const auto& [name, gradient] : usual.state) {
        if (!name.starts_with("gradient/")) continue;
        EXPECT_TRUE(close(one_rank.state.at(name).local(), gradient.local(), 2e-5)) << name;
      }
      for (const char* layout : {"fsdp=2,tp=2", "pp=2,ddp=2"})
        ExactRun(small_step(layout, exact), world, at::kFloat, scale, 1).expect_bits_of(one_rank);
    }
  });
}

TEST(BitwiseMode, AGradientThatIsNotFiniteReachesEveryRanksNorm) {
  on_ranks(2, [](parallel::World& world) {
    // Only one rank reads this row, and only the other's gradients count for the norm.
    const job::StepSpec spec = small_step("ddp=2", "--training.bitwise --model.vocab_size=5000");
    const auto token = random_samples(spec, 1)[3][0].item<int64_t>();
    const ChangeWeights spoil = [&](parallel::FullStateDict& weights) {
      weights.at("tok_embeddings.weight")[token].fill_(NAN);
    };
    const ExactRun run(spec, world, at::kFloat, spoil, 1);
    EXPECT_TRUE(std::isnan(run.last.grad_norm));
    EXPECT_FALSE(run.last.warnings.contains(trainer::kRerunWarning));
  });
}

}  // namespace
}  // namespace meshtrain::test
