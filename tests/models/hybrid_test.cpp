// Models with Gated DeltaNet layers, against the plain model in float64.

#include <ATen/ops/tensor.h>

#include "kernels/dispatch.h"
#include "models/families.h"
#include "models/hf_config.h"
#include "optim/muon.h"
#include "tests/support/parity.h"
#include "tests/support/plain_model.h"
#include "tests/support/ranks.h"
#include "trainer/choices.h"

namespace meshtrain::test {
namespace {

/// Three heads of keys, which two or four ranks do not divide.
job::StepSpec hybrid_step(const std::string& layout, const std::string& flags = "") {
  return small_step(layout,
                    "--model.name=qwen3_5_text --model.head_dim=8 --model.linear_pattern=LF "
                    "--model.linear_num_key_heads=3 --model.linear_num_value_heads=6 "
                    "--model.linear_key_head_dim=5 --model.linear_value_head_dim=7" +
                        (kEpsilonForSmallRows + flags));
}

void expect_hybrid_parity(const std::string& layout, const std::vector<std::string>& variants,
                          LocalTransport local = LocalTransport::kSharedMemory) {
  const auto on_each = [&](parallel::World& world) {
    for (const std::string& flags : variants) {
      SCOPED_TRACE(flags);
      expect_parity(hybrid_step(layout, flags), world);
    }
  };
  on_ranks(job::Layout::parse(layout).world_size(), on_each, local);
}

/// A document ends at one token in so many.
std::string documents_of(int tokens) {
  return concat("--model.document_mask --model.eos_id=1 --model.vocab_size=", tokens, " ");
}

TEST(Hybrid, AcrossChunksAndDocuments) {
  const std::string long_sample = "--training.seq_len=150 ";
  expect_hybrid_parity("fsdp=1", {long_sample, long_sample + documents_of(40),
                                  documents_of(4) + "--model.linear_conv_kernel_dim=1"});
}

TEST(Hybrid, TheGpusKernelsAndTheReferencesGiveTheSameGradients) {
  on_ranks(2, [](parallel::World& world) {
    for (const kernels::Variant variant : {kernels::Variant::kGpu, kernels::Variant::kReference}) {
      const kernels::ForcedVariant conv(kernels::Operation::kCausalConv, variant);
      const kernels::ForcedVariant rule(kernels::Operation::kDeltaRule, variant);
      const kernels::ForcedVariant norm(kernels::Operation::kGatedNorm, variant);
      expect_parity(hybrid_step("cp=2", documents_of(40) + "--training.seq_len=68"), world);
    }
  });
}

TEST(Hybrid, TheStateGoesOutAlongTheRanksAndBack) {
  // A stretch is longer than a chunk in the first, and shorter than the convolution in the last
  // two.
  expect_hybrid_parity("cp=3", {"--training.seq_len=390 --model.n_layers=1",
                                documents_of(9) + "--training.seq_len=42", "--training.seq_len=6",
                                documents_of(5) + "--training.seq_len=12"});
}

TEST(Hybrid, TheStateTravelsOverGlooWithEachKindOfRecomputation) {
  const std::string flags = documents_of(9) + "--training.seq_len=24 --activation_checkpoint.mode=";
  expect_hybrid_parity(
      "cp=3", {flags + "full", flags + "selective --activation_checkpoint.selective_ac_option=op"},
      LocalTransport::kGloo);
}

TEST(Hybrid, TheRanksWaitForAStateThatTravels) {
  on_ranks_with_worlds(4, [](const MakeWorld& make_world) {
    device::Streams streams = device::Streams::of(at::kCPU);
    streams.concurrent = true;
    parallel::World world = make_world(late_and_poisoned(1), streams);
    expect_parity(
        hybrid_step("pp=2,cp=2", "--parallelism.pipeline_parallel_schedule=ZBVZeroBubble"), world);
    world.everyone("end").barrier();
  });
}

TEST(Hybrid, TensorParallelRanksGetUnevenSharesOfTheHeadsOrNone) {
  const std::string muon = "--optimizer.name=Muon --optimizer.lr=0.1 ";
  const std::string one_head = "--model.linear_num_key_heads=1 ";
  expect_hybrid_parity("fsdp=2,tp=2", {"", muon, muon + one_head, "--model.linear_num_key_heads=2",
                                       one_head + "--parallelism.enable_async_tensor_parallel "
                                                  "--activation_checkpoint.mode=full"});
}

TEST(Hybrid, FrozenPartsOfTheLayer) {
  expect_hybrid_parity("fsdp=2", {"--optimizer.groups=[{match='*.core.*',frozen=true}]",
                                  "--optimizer.groups=[{match='*.delta_net.w*',frozen=true}]"});
}

TEST(Hybrid, EachChoiceStartsFromTheStateOfItsContext) {
  on_ranks(4, [](parallel::World& world) {
    Random random(3);
    const auto draw = [&](int count) {
      std::vector<int> ids(count);
      std::ranges::generate(ids, [&] { return random.between(0, 52); });
      return ids;
    };
    data::Task task;
    for (const int context : {1, 2, 9, 70, 5})
      task.questions.push_back(
          {.context = draw(context), .continuations = {draw(3), draw(1), draw(6)}});
    const job::StepSpec spec = hybrid_step("cp=2,tp=2");
    ASSERT_TRUE(spec.model.support.shared_prefixes);
    trainer::ParallelModel model(spec, world, at::kFloat);
    const parallel::FullStateDict weights = random_weights(model.model(), 1);
    parallel::load_full_state_dict(model.sharded().state_dict(), weights);
    model.sharded().weights_loaded();

    const data::LogLikelihoods scores = trainer::score_choices(task, 100, model);
    for (size_t i = 0; i < scores.size(); ++i) {
      const data::EncodedQuestion& question = task.questions[i];
      for (size_t choice = 0; choice < scores[i].size(); ++choice) {
        std::vector<int64_t> ids(question.context.begin(), question.context.end());
        std::ranges::copy(question.continuations[choice], std::back_inserter(ids));
        const at::Tensor shares =
            plain_logits(spec.model, weights, at::tensor(ids).unsqueeze(0))[0].log_softmax(1);
        double expected = 0;
        for (int64_t t = std::ssize(question.context); t < std::ssize(ids); ++t)
          expected += shares[t - 1][ids[t]].item<double>();
        EXPECT_NEAR(scores[i][choice], expected, 1e-4) << i << ", " << choice;
      }
    }
  });
}

TEST(Hybrid, ItsLayersCostTheSameAtEveryLength) {
  const auto model = hybrid_step("fsdp=1").model.build();
  const nn::Unit& delta_net = model->unit(1);
  EXPECT_EQ(delta_net.flops_per_token(8192),
            nn::weight_flops_per_token(delta_net) + (int64_t{18} * 6 * 5 * 7));
  EXPECT_GT(model->unit(2).flops_per_token(8192), model->unit(2).flops_per_token(1024));
}

TEST(Hybrid, MuonTakesItsProjectionsAndLeavesItsConvolution) {
  const auto model = hybrid_step("fsdp=1").model.build();
  for (const nn::Parameter* parameter : model->unit(1).parameters()) {
    const std::string& name = parameter->name();
    if (!name.starts_with("layers.0.delta_net.")) continue;
    EXPECT_EQ(optim::takes_muon(*parameter), name.starts_with("layers.0.delta_net.w")) << name;
  }
}

TEST(Hybrid, PatternsThatGiveTheSameLayersAreOneModel) {
  EXPECT_EQ(hybrid_step("fsdp=1", "--model.linear_pattern=LFLL").model.sizes,
            hybrid_step("fsdp=1").model.sizes);
}

TEST(Hybrid, WhatDoesNotFitIsRefusedByItsKey) {
  for (const auto& [flags, key] :
       {std::pair{"--model.linear_pattern=LS", "model.linear_pattern"},
        {"--model.linear_num_value_heads=4", "model.linear_num_key_heads"},
        {"--model.linear_value_head_dim=4000000", "linear_value_head_dim"},
        {"--model.linear_conv_kernel_dim=0", "model.linear_conv_kernel_dim"},
        {"--training.bitwise", "Gated DeltaNet"}}) {
    EXPECT_TRUE(refuses([given = flags] { hybrid_step("fsdp=1", given); }, {key})) << flags;
  }
}

TEST(Hybrid, AConfigThatItCannotComputeIsRefusedByItsKey) {
  const auto parse = [](const std::string& more) {
    const std::string text =
        R"({"model_type": "qwen3_5_text", "num_hidden_layers": 3, )" + more + "}";
    return models::parse_hf_config(text, "config.json", models::built_in_families());
  };
  EXPECT_EQ(parse(R"("full_attention_interval": 3)").sizes.own.text("linear_pattern"), "LLF");
  for (const char* types : {R"(["linear_attention"])", R"(["linear_attention", "mamba", 3])"})
    EXPECT_TRUE(refuses([&] { parse(concat(R"("layer_types": )", types)); }, {"layer_types"}));
  EXPECT_TRUE(refuses([&] { parse(R"("hidden_act": "gelu_pytorch_tanh")"); }, {"hidden_act"}));
}

}  // namespace
}  // namespace meshtrain::test
