#include "tests/support/parity.h"

#include "tests/support/ranks.h"

namespace meshtrain::test {
namespace {

using job::Layout;

void expect_parity_on(const std::string& layout, const std::vector<std::string>& variants = {""},
                      LocalTransport local = LocalTransport::kSharedMemory) {
  on_ranks(
      Layout::parse(layout).world_size(),
      [&](parallel::World& world) {
        for (const std::string& flags : variants) {
          SCOPED_TRACE(flags);
          expect_parity(small_step(layout, flags), world);
        }
      },
      local);
}

constexpr const char* kTied = "--model.tie_embeddings";

TEST(Parity, OneRank) {
  expect_parity_on("fsdp=1", {"", kTied, "--model.name=qwen3 --model.head_dim=10",
                              "--model.rope_scaling=8 --model.head_dim=32 --training.seq_len=150"});
}

TEST(Parity, GradientsAreNotScaledByPassesOrRanks) {
  expect_parity_on("ddp=2,fsdp=2", {"--training.global_batch_size=24"});
}

TEST(Parity, ReplicatedWeightsCountOnceInTheNorm) {
  expect_parity_on("ddp=2,fsdp=2,tp=2", {"", kTied});
}

TEST(Parity, KeyValueHeadsSharedByThreeRanks) {
  expect_parity_on("tp=3", {"--model.n_heads=6 --training.seq_len=18",
                            "--model.n_heads=6 --training.seq_len=18 --model.name=qwen3"});
}

TEST(Parity, AsyncTensorParallelismWithEachKindOfRecomputation) {
  const std::string async =
      "--parallelism.enable_async_tensor_parallel --model.n_heads=6 --training.seq_len=18 ";
  expect_parity_on("tp=3", {async, async + "--activation_checkpoint.mode=full --model.name=qwen3",
                            async + "--activation_checkpoint.mode=selective "
                                    "--activation_checkpoint.selective_ac_option=op"});
}

constexpr const char* kBiases =
    "--model.attention_bias --model.mlp_bias --model.n_heads=6 --training.seq_len=18 ";

TEST(Parity, BiasesAreAddedOnceAndTheirGradientsSummedOnce) {
  expect_parity_on("pp=2,tp=2", {"--model.name=qwen2",
                                 concat(kBiases,
                                        "--parallelism.pipeline_parallel_schedule=ZBVZeroBubble "
                                        "--activation_checkpoint.mode=full")});
}

TEST(Parity, BiasesOfKeyValueHeadsThatThreeRanksShare) {
  expect_parity_on("tp=3", {concat(kBiases, "--parallelism.enable_async_tensor_parallel"),
                            concat(kBiases,
                                   "--activation_checkpoint.mode=selective "
                                   "--activation_checkpoint.selective_ac_option=op")});
}

TEST(Parity, ASlidingWindowReachesAcrossTheRanksOfAContext) {
  const std::string window = "--model.name=mistral --model.sliding_window=6 ";
  expect_parity_on(
      "cp=2",
      {window, window + "--model.document_mask --model.eos_id=1 --model.vocab_size=5",
       window + "--model.window_pattern=SF --parallelism.context_parallel_rotate_method=alltoall"});
}

TEST(Parity, ANormOverAllHeadsCountsASharedKeyValueHeadOnce) {
  const std::string olmo = "--model.name=olmo2 --model.n_heads=6 --training.seq_len=18 ";
  expect_parity_on("tp=3", {olmo, olmo + "--model.n_kv_heads=1 --model.zero_centered_norms",
                            olmo + "--model.n_kv_heads=6 --activation_checkpoint.mode=full",
                            olmo + "--optimizer.groups=[{match='*.k_norm.*',frozen=true}]"});
}

TEST(Parity, LongRopeGoesByTheWholeSampleOnEachRankOfAContext) {
  // The second rank's positions end at 11.
  const std::string phi =
      "--model.name=phi3 --model.head_dim=8 --model.rope_fraction=0.5 --model.rope_type=longrope "
      "--model.rope_short_factors=[1.5,2] --model.rope_long_factors=[4,9] "
      "--model.rope_attention_factor=1.2 --model.rope_original_context=";
  expect_parity_on("cp=2", {phi + "15", phi + "16"});
}

TEST(Parity, GemmasBlockAndASoftCapOverSeveralChunks) {
  const std::string gemma =
      "--model.name=gemma3_text --model.sliding_window=5 --model.window_pattern=SF "
      "--model.logit_soft_cap=1.5 --training.z_loss=0.01 ";
  expect_parity_on("tp=2", {gemma + "--debug.kernels=gpu", gemma + "--debug.kernels=reference",
                            gemma + "--model.vocab_size=16411 --training.seq_len=260 "
                                    "--model.n_layers=1"});
}

constexpr const char* kMuon = "--optimizer.name=Muon --optimizer.lr=0.1 ";

TEST(Parity, MoreRanksThanAFullMeshTakes) {
  expect_parity_on("fsdp=9", {"", kMuon}, LocalTransport::kGloo);
}

TEST(Parity, AStageWhoseWeightsAreAllFrozen) {
  expect_parity_on(
      "pp=2,fsdp=2",
      {concat(kMuon, "--optimizer.groups=[{match='layers.2.*'},{match='*',frozen=true}]"),
       concat(kMuon, "--optimizer.groups=[{match='layers.0.*'},{match='*',frozen=true}]")});
}

// With streams, FSDP copies beside its collectives, and a pipeline warms up before its first step.
TEST(Parity, WhatOnlyAGpuDoesChangesNoGradient) {
  on_ranks_with_worlds(4, [](const MakeWorld& make_world) {
    device::Streams streams = device::Streams::of(at::kCPU);
    streams.concurrent = true;
    for (const char* layout : {"pp=2,fsdp=2", "pp=2,ddp=2"}) {
      for (const char* schedule : {"1F1B", "ZBVZeroBubble"}) {
        parallel::World world = make_world(late_and_poisoned(1), streams);
        expect_parity(
            small_step(
                layout,
                concat(kTied,
                       " --training.global_batch_size=8 --parallelism.pipeline_parallel_schedule=",
                       schedule)),
            world);
        world.everyone("end").barrier();
      }
    }
  });
}

TEST(Parity, MoreRanksThanKeyValueHeadsOrRows) {
  expect_parity_on(
      "tp=6",
      {"--model.n_heads=6 --training.seq_len=18",
       "--model.n_heads=6 --training.seq_len=18 --model.vocab_size=5 --model.ffn_hidden_dim=3",
       "--model.n_heads=6 --training.seq_len=18 --model.vocab_size=5 --model.ffn_hidden_dim=3 "
       "--training.z_loss=0.1 --optimizer.name=Muon --optimizer.lr=0.1"});
}

TEST(Parity, ALossOfSeveralChunksOnAnUnevenVocabulary) {
  const std::string large = "--model.vocab_size=16411 --training.seq_len=260 --model.n_layers=1";
  expect_parity_on("tp=2", {large, large + " --parallelism.disable_loss_parallel",
                            large + " --training.z_loss=0.01"});
}

TEST(Parity, EachPipelineScheduleWithTiedEmbeddings) {
  std::vector<std::string> variants;
  for (const char* schedule : {"GPipe", "1F1B", "Interleaved1F1B", "ZBVZeroBubble"}) {
    variants.push_back(concat(kTied,
                              " --training.local_batch_size=3 --training.global_batch_size=12",
                              " --parallelism.pipeline_parallel_schedule=", schedule));
  }
  expect_parity_on("pp=2,fsdp=2", variants);
}

TEST(Parity, FewerMicroBatchesThanStages) {
  expect_parity_on("pp=4", {"--training.local_batch_size=1"});
}

constexpr const char* kMixtral =
    "--model.name=mixtral --model.moe_inter_dim=10 --moe.balance_loss=0.3 ";

TEST(Parity, MixtralOnAnEpThatDoesNotDivideItsExperts) {
  // With four experts the last of three ranks has none.
  expect_parity_on("fsdp=6,ep=3",
                   {kMixtral, concat(kMixtral, "--model.num_experts=4"),
                    concat(kMixtral, kMuon, "--model.num_experts=4 --model.moe_inter_dim=5"),
                    concat(kMixtral, kMuon, "--model.num_experts=6")});
}

TEST(Parity, MoreExpertParallelRanksThanAFullMeshTakes) {
  expect_parity_on("fsdp=9,ep=9", {concat(kMixtral, "--model.num_experts=17")},
                   LocalTransport::kGloo);
}

TEST(Parity, ExpertsAndWholeRanksThatGetNoToken) {
  const auto starve = [](parallel::FullStateDict& weights) {
    weights.at("layers.0.moe.expert_bias").slice(0, 3).fill_(-10);
    weights.at("layers.1.moe.expert_bias").slice(0, 0, 5).fill_(-10);
  };
  on_ranks(4, [&](parallel::World& world) {
    for (const char* layout : {"fsdp=4,ep=4", "fsdp=2,tp=2,ep=2,etp=2", "pp=2,cp=2,ep=2"}) {
      for (const char* flags : {"--activation_checkpoint.mode=full", kMuon}) {
        SCOPED_TRACE(concat(layout, flags));
        expect_parity(small_step(layout, concat(kMixtral, flags)), world, starve);
      }
    }
  });
}

void expect_parity_with_biases_of_experts(const std::string& layout) {
  const std::string flags =
      concat(kMixtral, "--model.mlp_bias --model.router_bias --model.num_experts=4 ",
             "--model.n_heads=6 --training.seq_len=24 --model.activation=clamped_swiglu ");
  expect_parity_on(layout, {flags + kMuon, flags + "--activation_checkpoint.mode=full",
                            flags + "--optimizer.groups=[{match='*.experts.w?',frozen=true}]",
                            flags + "--optimizer.groups=[{match='*.bias',frozen=true}]"});
}

TEST(Parity, BiasesOfExpertsWithARankThatHasNoExpert) {
  expect_parity_with_biases_of_experts("fsdp=3,ep=3");
}

TEST(Parity, BiasesOfSplitExpertsAreAddedOnceAndTheirGradientsSummedOnce) {
  expect_parity_with_biases_of_experts("fsdp=2,tp=2,ep=2,etp=2");
}

TEST(Parity, SinksJoinEachSoftmaxOnceOnEveryRankOfAContext) {
  const std::string sinks =
      "--model.attention_sinks --model.sliding_window=6 --model.window_pattern=SF "
      "--model.document_mask --model.eos_id=1 --model.vocab_size=5 ";
  expect_parity_on("cp=2,tp=2",
                   {sinks, sinks + "--parallelism.context_parallel_rotate_method=alltoall",
                    sinks + "--debug.kernels=gpu --activation_checkpoint.mode=selective "
                            "--activation_checkpoint.selective_ac_option=op"});
}

TEST(Parity, FrozenExpertsOrRouters) {
  expect_parity_on("fsdp=2,ep=2",
                   {concat(kMixtral, "--optimizer.groups=[{match='*.experts.w[12]',frozen=true}]"),
                    concat(kMixtral, "--optimizer.groups=[{match='*.router.*',frozen=true}]")});
}

TEST(Parity, ExpertsWaitForWhatTravelsAndAWarmUpCountsNoTokens) {
  on_ranks_with_worlds(4, [](const MakeWorld& make_world) {
    device::Streams streams = device::Streams::of(at::kCPU);
    streams.concurrent = true;
    for (const char* layout : {"pp=2,fsdp=2,ep=2", "fsdp=4,ep=2"}) {
      parallel::World world = make_world(late_and_poisoned(1), streams);
      expect_parity(
          small_step(layout, concat(kMixtral, "--model.num_shared_experts=1 ",
                                    "--model.num_experts=6 --moe.bias_update_rate=0.1 ",
                                    "--parallelism.pipeline_parallel_schedule=ZBVZeroBubble")),
          world);
      world.everyone("end").barrier();
    }
  });
}

Layout draw_layout(Random& random, int ranks) {
  Layout layout;
  for (int factor = 2; ranks > 1;) {
    if (ranks % factor != 0) {
      ++factor;
      continue;
    }
    *random.pick<int*>({&layout.pp, &layout.ddp, &layout.fsdp, &layout.fsdp, &layout.cp, &layout.tp,
                        &layout.tp}) *= factor;
    ranks /= factor;
  }
  return layout;
}

std::string draw_flags(Random& random, const Layout& layout, bool is_dense = true) {
  std::ostringstream flags;
  const auto draw = [&](const char* key, const std::vector<std::string>& choices) {
    std::string choice = random.pick(choices);
    flags << " --" << key << "=" << choice;
    return choice;
  };
  const int heads = layout.tp * random.between(1, layout.tp > 4 ? 2 : 4);
  int kv_heads = random.between(1, heads);
  while (heads % kv_heads != 0) --kv_heads;
  const std::string schedule = draw("parallelism.pipeline_parallel_schedule",
                                    {"GPipe", "1F1B", "Interleaved1F1B", "ZBVZeroBubble"});
  const int stages = layout.pp * (schedule == "GPipe" || schedule == "1F1B" ? 1 : 2);
  const int micro_batch = random.between(1, 2);
  const int local_batch = micro_batch * random.between(1, 3);
  const int multiple = layout.tp * (layout.cp > 1 ? 2 * layout.cp : 1);
  if (is_dense) flags << " --model.n_kv_heads=" << kv_heads;
  flags << " --model.n_heads=" << heads
        << " --model.n_layers=" << std::max(1, stages - 2) + random.between(0, 2)
        << " --training.seq_len=" << multiple * (1 + (random.pick<int>({7, 13, 71}) / multiple))
        << " --training.local_batch_size=" << local_batch
        << " --parallelism.pipeline_parallel_microbatch_size=" << micro_batch
        << " --training.global_batch_size="
        << local_batch * layout.data_parallel() * random.between(1, 2)
        << " --debug.seed=" << random.between(0, 1000)
        << " --model.eos_id=1 --training.max_norm=0.01";
  if (!is_dense || draw("model.name", {"llama3", "mistral", "qwen2", "qwen3"}) != "qwen2") {
    draw("model.attention_bias", {"false", "false", "true"});
  }
  if (is_dense) draw("model.mlp_bias", {"false", "false", "true"});
  draw("model.sliding_window", {"0", "0", "3", "10"});
  draw("model.window_pattern", {"S", "FS"});
  draw("model.rope_type", {"llama3", "linear"});
  draw("model.dim", {"7", "13", "16", "31"});
  if (is_dense) draw("model.head_dim", {"4", "6", "16", "22"});
  draw("model.ffn_hidden_dim", {"2", "5", "17", "32"});
  draw("model.vocab_size", {"3", "7", "31", "64", "101"});
  draw("model.rope_scaling", {"1", "8"});
  draw("model.attention_backend", {"flash", "flash", "math"});
  draw("parallelism.fsdp_reshard_after_forward", {"default", "always", "never"});
  draw("parallelism.context_parallel_rotate_method", {"allgather", "alltoall"});
  draw("activation_checkpoint.mode", {"none", "full", "selective", "selective"});
  draw("activation_checkpoint.selective_ac_option", {"op", "2"});
  for (const char* key : {"model.tie_embeddings", "model.document_mask",
                          "parallelism.fsdp_prefetch", "parallelism.disable_loss_parallel"}) {
    draw(key, {"true", "false"});
  }
  return flags.str();
}

/// The activation, the sinks, and with experts their biases and the shared experts' gate. They are
/// drawn from a sequence of their own, which leaves the other flags of each case as they are.
std::string draw_gating(Random& random, const std::string& flags) {
  const auto has = [&](const char* flag) { return flags.find(flag) != std::string::npos; };
  const auto coin = [&](const char* key) {
    return concat(" --model.", key, random.coin() ? "=true" : "=false");
  };
  std::string drawn = coin("attention_sinks");
  // A tolerance goes by a gradient's largest value, and a lone sum over the tokens may cancel.
  if (has("n_heads=1 ")) drawn.clear();
  drawn += random.pick<std::string>(
      {"", " --model.activation=geglu",
       " --model.activation=clamped_swiglu --model.swiglu_limit=1.2 --model.swiglu_alpha=1.3"});
  if (!has("num_experts")) return drawn;
  drawn += coin("mlp_bias");
  drawn += coin("router_bias");
  if (has("num_shared_experts=0")) return drawn;
  drawn += coin("shared_expert_gate");
  return random.coin() ? drawn : drawn + " --model.shared_inter_dim=7";
}

/// The options of the block that go with the flags so far. They too have a sequence of their own.
std::string draw_options(Random& random, const std::string& flags) {
  const auto has = [&](const char* flag) { return flags.find(flag) != std::string::npos; };
  std::string drawn;
  // Half of the options keep the family's value.
  const auto draw = [&](const char* key, const std::vector<std::string>& choices) {
    if (random.coin()) drawn += concat(" --model.", key, "=", random.pick(choices));
  };
  draw("norm_position", {"after", "around"});
  if (!drawn.empty() || has("linear_pattern")) drawn += kEpsilonForSmallRows;
  draw("zero_centered_norms", {"true"});
  draw("rope_pattern", {"RN", "NRR"});
  draw("window_rope_theta", {"30"});
  draw("embedding_scale", {"2.5"});
  draw("attention_scale", {"0.15"});
  draw("residual_scale", {"0.6"});
  draw("logit_divisor", {"1.7"});
  draw("logit_soft_cap", {"1.5", "30"});
  if (has("deepseek_v3")) return drawn;
  draw("qk_norm", {"none", "head", "projection", "projection"});
  draw("attention_gate", {"true"});
  draw("window_rope_scaling", {"1", has("rope_scaling=8") ? "3" : "1"});
  if (has("head_dim=4") || has("head_dim=16")) draw("rope_fraction", {"0.5"});
  return drawn;
}

/// Muon or AdamW, a z-loss, and some groups, which overlap.
std::string draw_recipe(Random& random) {
  std::vector<std::string> groups;
  for (int i = random.between(1, 4); i > 0; --i) {
    groups.push_back(concat(
        "{match='",
        random.pick<std::string>({"*norm.weight", "tok_*", "layers.0.*", "*.wk.*", "*.w[13].*",
                                  "*.attention.*", "*.wo.weight", "output.weight"}),
        "',",
        random.pick<std::string>(
            {"frozen=true", "lr_factor=0.3", "weight_decay=0.2", "lr_factor=1.5,weight_decay=0"}),
        "}"));
  }
  const bool is_muon = random.between(0, 2) > 0;
  std::string flags = concat(" --optimizer.groups=[", join(groups, ","), "]");
  flags += concat(" --training.z_loss=", random.pick<double>({0, 0.01, 0.3}));
  if (!is_muon) return flags;
  flags += concat(" --optimizer.muon_momentum=", random.pick<double>({0, 0.6, 0.95}));
  return concat(flags, " --optimizer.name=Muon --optimizer.lr=0.1 --optimizer.muon_lr_scale=",
                random.coin() ? "original" : "match_rms_adamw");
}

/// Any `ep` that the layout allows, whether or not it divides the experts.
std::string draw_experts(Random& random, Layout& layout) {
  layout.etp = random.between(0, 2) == 0 ? layout.tp : 1;
  const int ranks = layout.fsdp * layout.cp * layout.tp / layout.etp;
  layout.ep = random.between(1, 2 * ranks);
  while (ranks % layout.ep != 0) --layout.ep;
  std::ostringstream flags;
  const auto draw = [&]<class T>(const char* key, std::initializer_list<T> choices) {
    const T choice = random.pick<T>(choices);
    flags << " --" << key << "=" << choice;
    return choice;
  };
  const int groups = draw("model.num_expert_groups", {1, 1, 2, 3});
  const int each = random.between(groups == 1 ? 2 : 1, groups == 1 ? 9 : 3);
  const int open = each * draw("model.num_limited_groups", {1, std::max(1, groups - 1), groups});
  const int top_k = std::min({random.between(1, 4), open, (groups * each) - 1});
  flags << " --model.num_experts=" << groups * each << " --model.top_k=" << top_k;
  // One normalised score is 1, and its gradient nothing but rounding.
  draw("model.route_norm", {"false", top_k > 1 ? "true" : "false"});
  draw("model.score_func", {"softmax", "sigmoid"});
  draw("model.route_scale", {1.0, 2.5});
  draw("model.moe_inter_dim", {2, 5, 16});
  draw("model.num_shared_experts", {0, 0, 1, 2});
  draw("model.moe_pattern", {"M", "M", "DM", "MD"});
  draw("moe.balance_loss", {0.0, 0.1, 0.5});
  draw("moe.bias_update_rate", {0.0, 0.05});
  draw("parallelism.enable_async_tensor_parallel", {"false", "true"});
  if (draw("model.name", {"mixtral", "qwen3", "deepseek_v3"}) != std::string("deepseek_v3")) {
    draw("model.head_dim", {4, 6, 16});
    draw("model.n_kv_heads", {1, layout.tp});
    return flags.str();
  }
  draw("model.n_kv_heads", {"None"});
  draw("model.q_lora_rank", {0, 9});
  draw("model.kv_lora_rank", {7, 16});
  draw("model.qk_nope_head_dim", {0, 4, 10});
  draw("model.qk_rope_head_dim", {2, 8});
  draw("model.v_head_dim", {3, 12, 21});
  draw("model.rope_mscale", {0.0, 0.7});
  return flags.str();
}

/// Gated DeltaNet layers, with any number of heads whatever the `tp`.
std::string draw_hybrid(Random& random, const Layout& layout) {
  std::ostringstream flags;
  const auto draw = [&]<class T>(const char* key, std::initializer_list<T> choices) {
    const T choice = random.pick<T>(choices);
    flags << " --model." << key << "=" << choice;
    return choice;
  };
  flags << " --model.name=qwen3_5_text --model.head_dim=16 --model.n_kv_heads=1";
  const int key_heads = draw("linear_num_key_heads", {1, 2, 3, layout.tp});
  // As with the sinks, the gradient of a lone head's decay may cancel.
  draw("linear_num_value_heads", {key_heads > 1 ? key_heads : 4, 2 * key_heads, 3 * key_heads});
  draw("linear_key_head_dim", {5, 16, 18});
  draw("linear_value_head_dim", {7, 16, 19});
  draw("linear_conv_kernel_dim", {1, 2, 4, 4, 7});
  draw("linear_pattern", {"L", "LF", "LLLF"});
  if (random.coin()) flags << " --parallelism.enable_async_tensor_parallel";
  return flags.str();
}

class DrawnMeshes : public testing::TestWithParam<int> {};

// MESHTRAIN_TEST_CASES sets the number of cases for each count of ranks: that many with plain
// AdamW, and as many with a drawn recipe.
TEST_P(DrawnMeshes, MatchThePlainModel) {
  on_ranks(GetParam(), [](parallel::World& world) {
    Random random(world.size());
    Random for_gating(200 + world.size());
    Random for_options(400 + world.size());
    const int cases = repetitions("MESHTRAIN_TEST_CASES", 6);
    for (int i = 0; i < 2 * cases && !HasFailure(); ++i) {
      const Layout layout = draw_layout(random, world.size());
      const std::string degrees = world.size() == 1 ? "fsdp=1" : layout.describe();
      std::string flags = draw_flags(random, layout);
      flags += draw_gating(for_gating, flags);
      flags += draw_options(for_options, flags);
      if (i >= cases) flags += draw_recipe(random);
      SCOPED_TRACE(degrees + flags);
      expect_parity(small_step(degrees, flags), world);
    }
  });
}

TEST_P(DrawnMeshes, MatchThePlainModelWithExperts) {
  on_ranks(GetParam(), [](parallel::World& world) {
    Random random(100 + world.size());
    Random for_gating(300 + world.size());
    Random for_options(500 + world.size());
    const int cases = repetitions("MESHTRAIN_TEST_CASES", 6);
    for (int i = 0; i < 2 * cases && !HasFailure(); ++i) {
      Layout layout = draw_layout(random, world.size());
      std::string flags = draw_flags(random, layout, /*is_dense=*/false);
      flags += draw_experts(random, layout);
      flags += draw_gating(for_gating, flags);
      flags += draw_options(for_options, flags);
      if (i >= cases) flags += draw_recipe(random);
      const std::string degrees = world.size() == 1 ? "fsdp=1" : layout.describe();
      SCOPED_TRACE(degrees + flags);
      expect_parity(small_step(degrees, flags), world);
    }
  });
}

TEST_P(DrawnMeshes, MatchThePlainModelWithGatedDeltaNet) {
  on_ranks(GetParam(), [](parallel::World& world) {
    Random random(400 + world.size());
    const int cases = repetitions("MESHTRAIN_TEST_CASES", 2);
    for (int i = 0; i < 2 * cases && !HasFailure(); ++i) {
      const Layout layout = draw_layout(random, world.size());
      std::string flags = draw_flags(random, layout, /*is_dense=*/false);
      flags += draw_hybrid(random, layout);
      flags += draw_options(random, flags);
      if (i >= cases) flags += replaced(draw_recipe(random), ".attention.", ".core.");
      const std::string degrees = world.size() == 1 ? "fsdp=1" : layout.describe();
      SCOPED_TRACE(degrees + flags);
      expect_parity(small_step(degrees, flags), world);
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Ranks, DrawnMeshes, testing::Range(1, 9),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace meshtrain::test
