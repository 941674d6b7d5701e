#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>

#include "diagnostics/text.h"
#include "models/hf_config.h"
#include "models/model_spec.h"
#include "models/models.h"
#include "tests/support/checks.h"

namespace meshtrain::test {
namespace {

using models::ModelKeys;
using models::ModelSpec;
using models::StoredModel;

ModelSpec resolved(const ModelKeys& keys, const std::optional<StoredModel>& stored = {}) {
  return models::resolve_model(keys, models::built_in_families(), stored);
}

TEST(Flavors, HaveThePublishedParameterCounts) {
  const auto count = [](const char* name, const char* flavor) {
    return resolved({.name = name, .flavor = flavor}).build()->parameter_count();
  };
  EXPECT_EQ(count("llama3", "debugmodel"), 6'163'712);
  EXPECT_EQ(count("llama3", "1B"), 1'235'814'400);
  EXPECT_EQ(count("llama3", "8b"), 8'030'261'248);
  EXPECT_EQ(count("llama3", "70B"), 70'553'706'496);
  EXPECT_EQ(count("llama3", "405B"), 405'853'388'800);
  EXPECT_EQ(count("qwen3", "0.6B"), 596'049'920);
  EXPECT_EQ(count("qwen2", "0.5B"), 494'032'768);
  EXPECT_EQ(count("qwen2", "1.5B"), 1'543'714'304);
  EXPECT_EQ(count("qwen2", "7B"), 7'615'616'512);
  EXPECT_EQ(count("mistral", "7B"), 7'241'732'096);
}

TEST(Flavors, ThoseNamedAfterAMaskingKernelHaveDocumentMasks) {
  const ModelSpec plain = resolved({.flavor = "8B"});
  EXPECT_FALSE(plain.keys.document_mask);
  for (const char* flavor : {"8B_flex", "8b_varlen"}) {
    const ModelSpec masked = resolved({.flavor = flavor});
    EXPECT_TRUE(masked.keys.document_mask);
    EXPECT_EQ(masked.sizes, plain.sizes);
  }
}

TEST(Flavors, OfDeepSeekRouteAsTorchtitansDoUnlessTheStoredModelDiffers) {
  const auto router_of = [](const ModelSpec& model) {
    const models::ModelSizes& sizes = model.sizes;
    return concat(sizes.score_func, sizes.route_norm ? " normalised" : "", " x", sizes.route_scale);
  };
  for (const auto& [flavor, router] : {std::pair{"debugmodel", "softmax x1"},
                                       {"16B", "softmax x1"},
                                       {"236B", "softmax x16"},
                                       {"671B", "sigmoid normalised x2.5"}}) {
    EXPECT_EQ(router_of(resolved({.name = "deepseek_v3", .flavor = flavor})), router);
  }
  const ModelKeys model{.name = "deepseek_v3", .flavor = "16B"};
  StoredModel stored{.family = model.name, .sizes = resolved(model).sizes};
  stored.sizes.score_func = "sigmoid";
  stored.sizes.route_norm = true;
  stored.sizes.route_scale = 2.5;
  EXPECT_EQ(router_of(resolved(model, stored)), "sigmoid normalised x2.5");
}

TEST(Sizes, OneExpertForATokenIsNotNormalisedUnlessTheModelIsDefinedSo) {
  const ModelKeys two{.name = "qwen3", .flavor = "debugmodel_moe"};
  ModelKeys one = two;
  one.sizes["top_k"] = 1;
  EXPECT_EQ(resolved(one).sizes.route_norm, false);
  EXPECT_TRUE(refuses(
      [] { resolved({.name = "mixtral", .flavor = "debugmodel", .sizes = {{"top_k", 1}}}); },
      {"model.top_k is 1", "model.route_norm"}));
  StoredModel stored{.family = "qwen3", .sizes = resolved(two).sizes};
  const auto from_stored = [&] { return resolved(one, stored); };
  EXPECT_TRUE(refuses(from_stored, {"the stored model", "model.route_norm"}));
  stored.sizes.top_k = 1;
  EXPECT_EQ(resolved(from_stored().keys).sizes.route_norm, true);
}

TEST(Flavors, FlopsLeaveOutTheEmbeddingAndCountATiedHeadOnce) {
  EXPECT_EQ(resolved({.flavor = "8B"}).build()->flops_per_token(8192),
            (6 * (8'030'261'248 - (int64_t{128256} * 4096))) + (int64_t{12} * 32 * 4096 * 8192));
  EXPECT_EQ(resolved({.flavor = "1B"}).build()->flops_per_token(10),
            (int64_t{6} * 1'235'814'400) + (int64_t{12} * 16 * 2048 * 10));
}

TEST(Sizes, BesideAFlavorOverrideItAndAloneHaveNoRopeScaling) {
  const auto narrow = resolved({.flavor = "debugmodel", .sizes = {{"n_heads", 4}}}).sizes;
  EXPECT_EQ(narrow.head_dim, 64);
  EXPECT_EQ(narrow.n_kv_heads, 4);
  EXPECT_EQ(narrow.rope_scaling, 8);
  const auto bare =
      resolved({.sizes = {{"dim", 256}, {"n_layers", 1}, {"n_heads", 8}, {"vocab_size", 10}}})
          .sizes;
  EXPECT_EQ(bare.rope_scaling, 1);
  EXPECT_EQ(bare.norm_eps, 1e-5);
  EXPECT_EQ(bare.ffn_hidden_dim, 768);
  EXPECT_TRUE(refuses([] { resolved({.flavor = "9B"}); }, {"model.flavor", "9B", "8B"}));
  EXPECT_TRUE(
      refuses([] { resolved({.sizes = {{"dim", 8}}}); }, {"model.flavor", "model.n_layers"}));
  EXPECT_TRUE(refuses([] { resolved({.flavor = "8B", .sizes = {{"n_kv_heads", 5}}}); },
                      {"n_kv_heads is 5", "32"}));
  EXPECT_TRUE(refuses([] { resolved({.flavor = "8B", .sizes = {{"head_dim", 5}}}); },
                      {"head_dim", "even"}));
}

std::map<std::string, at::Tensor> initial_values(bool tied, int64_t seed) {
  const auto model =
      resolved({.flavor = "debugmodel", .sizes = {{"tie_embeddings", tied}}}).build();
  std::map<std::string, at::Tensor> values;
  for (const nn::Parameter* parameter : model->parameters()) {
    values[parameter->name()] = at::empty(parameter->shape());
    parameter->fill_initial(values[parameter->name()], {0, 0}, seed);
  }
  return values;
}

TEST(InitialValues, FollowTheirDistributions) {
  const auto values = initial_values(false, 0);
  const double cut_at_three = 0.98658;  // of the standard deviation
  const std::map<std::string, double> deviations{{"tok_embeddings", 1},
                                                 {"layers.3.attention.wq", 0.02},
                                                 {"layers.3.attention.wv", 0.02},
                                                 {"layers.1.attention.wo", 0.01},
                                                 {"layers.1.feed_forward.w1", 0.02},
                                                 {"layers.1.feed_forward.w2", 0.01},
                                                 {"layers.1.feed_forward.w3", 0.01},
                                                 {"output", cut_at_three / 16}};
  for (const auto& [name, deviation] : deviations) {
    const at::Tensor unit = values.at(name + ".weight").div(deviation);
    EXPECT_NEAR(unit.std().item<double>(), 1, 0.01) << name;
    EXPECT_NEAR(unit.mean().item<double>(), 0, 0.015) << name;
  }
  EXPECT_LE(values.at("output.weight").abs().max().item<double>(), 3.0001 / 16);
  EXPECT_GT(values.at("tok_embeddings.weight").abs().max().item<double>(), 4);
  EXPECT_TRUE(values.at("layers.0.ffn_norm.weight").eq(1).all().item<bool>());
  EXPECT_NEAR(initial_values(true, 0).at("tok_embeddings.weight").std().item<double>(),
              cut_at_three / 16, 1e-3);

  const auto correlation = [&](const at::Tensor& other) {
    return other.mul(values.at("layers.0.attention.wq.weight")).mean().item<double>() / 4e-4;
  };
  EXPECT_NEAR(correlation(values.at("layers.0.attention.wk.weight")), 0, 0.02);
  EXPECT_NEAR(correlation(initial_values(false, 1).at("layers.0.attention.wq.weight")), 0, 0.02);
}

models::HfModel read_with(const std::string& extra) {
  const TempFolder folder;
  return models::read_hf_config(
      folder.write(
          "config.json",
          concat(
              R"({"model_type": "llama", "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4,
          "intermediate_size": 96, "vocab_size": 100, )",
              extra, "}")),
      models::built_in_families());
}

TEST(HfConfig, ReadsBothSpellingsOfRope) {
  const models::ModelSizes older =
      read_with(
          R"("rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0})")
          .sizes;
  EXPECT_EQ(older.rope_theta, 5e5);
  EXPECT_EQ(older.rope_scaling, 32);
  EXPECT_EQ(older.n_kv_heads, 4);
  EXPECT_EQ(older.head_dim, 16);
  EXPECT_EQ(
      read_with(R"("rope_parameters": {"rope_theta": 500000, "rope_type": "llama3", "factor": 32})")
          .sizes,
      older);
  EXPECT_EQ(read_with(R"("rope_scaling": null)").sizes.rope_scaling, 1);
}

TEST(HfConfig, AScalingThatWasAddedKeepsTheBaseAndTwoBasesAreRefused) {
  const std::string saved = R"("rope_parameters": {"rope_type": "default", "rope_theta": 5e5}, )";
  for (const char* type : {"llama", "mixtral"}) {  // the second has a default base of its own
    const models::ModelSizes sizes =
        read_with(concat(saved, R"("rope_scaling": {"rope_type": "yarn", "factor": 4}, )",
                         R"("model_type": ")", type, '"'))
            .sizes;
    EXPECT_EQ(sizes.rope_theta, 5e5);
    EXPECT_EQ(sizes.rope_type, "yarn");
  }
  EXPECT_EQ(read_with(saved + R"("rope_theta": 500000)").sizes.rope_theta, 5e5);
  EXPECT_TRUE(refuses([&] { read_with(saved + R"("rope_theta": 1e6)"); },
                      {"rope_theta", "rope_parameters"}));
}

TEST(HfConfig, Qwen3sHeadsAre128WideUnlessItSaysOtherwise) {
  EXPECT_EQ(read_with(R"("model_type": "qwen3")").sizes.head_dim, 128);
  EXPECT_EQ(read_with(R"("model_type": "qwen3", "head_dim": 32)").sizes.head_dim, 32);
}

TEST(Sizes, ThatAreNotGivenComeFromTheStoredModelEvenBesideAFlavor) {
  StoredModel stored{.family = "mistral", .origin = "there", .context_length = 512};
  stored.sizes = resolved({.name = "mistral",
                           .flavor = "debugmodel",
                           .sizes = {{"vocab_size", 99},
                                     {"rope_theta", 7e5},
                                     {"norm_eps", 1e-3},
                                     {"tie_embeddings", true},
                                     {"sliding_window", 0}}})
                     .sizes;
  const auto from_stored = [&](const ModelKeys& keys) { return resolved(keys, stored); };
  EXPECT_EQ(from_stored({.sizes = {{"dim", 256}, {"n_layers", 6}, {"n_heads", 8}}}).sizes,
            stored.sizes);
  EXPECT_EQ(resolved(from_stored({.flavor = "debugmodel"}).keys).sizes, stored.sizes);
  EXPECT_EQ(from_stored({.sizes = {{"rope_scaling", 4}, {"rope_type", "yarn"}}})
                .sizes.rope_original_context,
            512);
  EXPECT_TRUE(
      refuses([&] { from_stored({.sizes = {{"rope_type", "yarn"}}}); }, {"model.rope_scaling"}));
  EXPECT_TRUE(refuses(
      [] {
        resolved({.name = "qwen2",
                  .flavor = "0.5B",
                  .sizes = {{"rope_scaling", 4}, {"rope_type", "yarn"}}});
      },
      {"model.rope_original_context"}));
  EXPECT_TRUE(refuses([] { resolved({.flavor = "8B", .sizes = {{"window_pattern", "SL"}}}); },
                      {"window_pattern"}));
}

TEST(HfConfig, AnAbsentKeyTakesItsFamilysDefaultAndANullOneDoesNot) {
  const models::ModelSizes absent = read_with(R"("model_type": "mistral")").sizes;
  EXPECT_EQ(absent.sliding_window, 4096);
  EXPECT_EQ(absent.n_kv_heads, 8);
  const models::ModelSizes null =
      read_with(R"("model_type": "mistral", "sliding_window": null, "num_key_value_heads": null)")
          .sizes;
  EXPECT_EQ(null.sliding_window, 0);
  EXPECT_EQ(null.n_kv_heads, 4);
  EXPECT_EQ(read_with(R"("model_type": "qwen2", "sliding_window": 9, "max_window_layers": 0)")
                .sizes.sliding_window,
            0);
  EXPECT_EQ(
      read_with(R"("model_type": "qwen2", "use_sliding_window": true, "max_window_layers": 1)")
          .sizes.window_pattern,
      "FS");
}

TEST(HfConfig, RefusesWhatWouldChangeTheModelByName) {
  EXPECT_TRUE(refuses([] { read_with(R"("rope_scaling": {"type": "dynamic", "factor": 4})"); },
                      {"config.json", "dynamic"}));
  EXPECT_TRUE(
      refuses([] { read_with(R"("partial_rotary_factor": 0.5)"); }, {"partial_rotary_factor"}));
  EXPECT_TRUE(refuses([] { read_with(R"("is_causal": false)"); }, {"is_causal"}));
  EXPECT_TRUE(refuses(
      [] {
        read_with(
            R"("model_type": "mistral", "layer_types": ["chunked_attention", "full_attention"])");
      },
      {"layer_types"}));
  EXPECT_TRUE(refuses([] { read_with(R"("hidden_act": "gelu")"); }, {"gelu", "silu"}));
  EXPECT_TRUE(refuses([] { read_with(R"("head_dim": "16")"); }, {"head_dim", "number"}));
  EXPECT_TRUE(refuses([] { read_with(R"("quantization_config": {"quant_method": "bitnet"})"); },
                      {"quantization_config", "bitnet"}));
  EXPECT_TRUE(refuses([] { read_with(R"("transformers_weights": "ema.safetensors")"); },
                      {"transformers_weights"}));
  EXPECT_TRUE(refuses([] { read_with("cut"); }, {"config.json", "JSON"}));
}

TEST(HfConfig, ReadsGemmasFirstSpellingAndTheTextOfAMultimodalFile) {
  const models::HfModel model = read_with(R"("model_type": "gemma3", "eos_token_id": [9, 1],
      "text_config": {"num_hidden_layers": 4, "sliding_window_pattern": 2, "hidden_size": 64,
      "rope_local_base_freq": 50, "rope_scaling": {"rope_type": "linear", "factor": 8}})");
  EXPECT_EQ(model.family, "gemma3_text");
  EXPECT_EQ(model.eos_id, 9);
  EXPECT_EQ(model.sizes.window_pattern, "SFSF");
  EXPECT_EQ(model.sizes.embedding_scale, 8);
  EXPECT_EQ(model.sizes.rope_theta, 1e6);
  EXPECT_EQ(model.sizes.rope_scaling, 8);
  EXPECT_EQ(model.sizes.with_window_rope().rope_theta, 50);
  EXPECT_EQ(model.sizes.with_window_rope().rope_scaling, 1);
}

TEST(HfConfig, RefusesTheSettingsOfAFamilyThatWeLackByName) {
  for (const auto& [type, key, value] : {
           std::tuple{"gemma3_text", "attn_logit_softcapping", "50"},
           {"gemma3_text", "use_bidirectional_attention", "true"},
           {"gemma3_text", "hidden_activation", R"("relu")"},
           {"gemma3", "text_config", "null"},
           {"olmo3", "rope_parameters", R"({"rope_type": "default"})"},
           {"olmo2", "rope_parameters", R"({"full_attention": {}})"},
           {"smollm3", "no_rope_layers", "[1]"},
           {"phi3", "partial_rotary_factor", "1.5"},
       }) {
    const std::string extra = concat(R"("model_type": ")", type, R"(", ")", key, R"(": )", value);
    EXPECT_TRUE(refuses([&] { read_with(extra); }, {key})) << extra;
  }
  EXPECT_TRUE(
      refuses([] { read_with(R"("rope_scaling": {"type": "longrope", "short_factor": [1, 2]})"); },
              {"short_factor", "8 positive numbers"}));
}

TEST(Options, ThatDoNotFitAreRefusedByName) {
  const auto with = [](const char* family, const io::Values& sizes) {
    return [=] { resolved({.name = family, .flavor = "debugmodel", .sizes = sizes}); };
  };
  EXPECT_TRUE(refuses(with("llama3", {{"rope_fraction", 0.2}}), {"model.rope_fraction", "even"}));
  EXPECT_TRUE(refuses(with("llama3", {{"rope_pattern", "RS"}}), {"model.rope_pattern"}));
  EXPECT_TRUE(refuses(with("mistral", {{"window_rope_scaling", 2}}), {"model.rope_scaling"}));
  EXPECT_TRUE(refuses(with("phi3", {{"rope_type", "longrope"}, {"rope_original_context", 8}}),
                      {"model.rope_short_factors", "12 pairs"}));
  EXPECT_TRUE(refuses(with("deepseek_v3", {{"attention_gate", true}}), {"model.attention_gate"}));
}

TEST(Options, AnExportRefusesEachThatItsClassWouldLose) {
  const auto expect_refused = [](const char* family, const std::string& key,
                                 const io::Value& value) {
    const ModelSpec model =
        resolved({.name = family, .flavor = "debugmodel", .sizes = {{key, value}}});
    EXPECT_TRUE(refuses([&] { models::format_hf_config(*model.family, model.sizes, {}); },
                        {"model." + key, "cannot be exported"}))
        << family;
  };
  for (const char* key : {"rope_fraction", "window_rope_theta", "embedding_scale",
                          "attention_scale", "residual_scale", "logit_divisor", "logit_soft_cap"}) {
    expect_refused("mistral", key, 0.5);
  }
  for (const char* key : {"zero_centered_norms", "attention_gate", "attention_sinks"})
    expect_refused("llama3", key, true);
  expect_refused("llama3", "rope_pattern", "RN");
  expect_refused("qwen3", "qk_norm", "none");
  expect_refused("olmo2", "norm_position", "before");
  expect_refused("gemma3_text", "embedding_scale", 1.0);
  expect_refused("gemma3_text", "attention_scale", 0.3);
}

TEST(Families, RefuseTheKeysOfAnotherAndSaveOnlyThoseThatApply) {
  EXPECT_TRUE(refuses([] { resolved({.flavor = "8B", .sizes = {{"kv_lora_rank", 8}}}); },
                      {"model.kv_lora_rank is a key of deepseek_v3"}));
  EXPECT_TRUE(
      refuses([] { resolved({.flavor = "8B", .sizes = {{"depth", 8}}}); }, {"model.depth"}));
  const io::Values dense = resolved({.flavor = "8B"}).keys.sizes;
  EXPECT_EQ(dense.at("num_experts"), io::Value(0));
  for (const char* key : {"top_k", "kv_lora_rank", "window_pattern", "rope_attention_factor"})
    EXPECT_FALSE(dense.contains(key)) << key;
}

TEST(Families, EachFlavorSurvivesItsSavedKeysAndItsConfigJson) {
  for (const models::Family& family : models::built_in_families()) {
    for (const models::Flavor& flavor : family.flavors) {
      SCOPED_TRACE(family.name + " " + flavor.name);
      const ModelSpec model = resolved({.name = family.name, .flavor = flavor.name});
      EXPECT_EQ(resolved({.name = family.name, .sizes = model.keys.sizes}).sizes, model.sizes);
      EXPECT_EQ(model.support.bitwise, !model.has_experts && model.sizes.qk_norm != "projection" &&
                                           !model.sizes.attention_gate);
      const auto exported = [&] {
        return models::format_hf_config(family, model.sizes, {.context_length = 8});
      };
      if (family.name == "deepseek_v3" && model.sizes.score_func == "softmax") {
        EXPECT_TRUE(refuses(exported, {"model.score_func", "sigmoid"}));
      } else {
        EXPECT_EQ(models::parse_hf_config(exported(), "there", {family}).sizes.spelled_out(),
                  model.sizes.spelled_out());
      }
    }
  }
}

TEST(Families, AVariantOfLlamaAddsAKeyThatConfigJsonCarries) {
  models::Family variant = models::llama3::family();
  variant.name = variant.hf_classes[0].model_type = "variant";
  variant.keys = {{.name = "gain", .value = 1.0, .hf_name = "logit_scale"}};
  const ModelSpec model = models::resolve_model(
      {.name = "Variant", .flavor = "debugmodel", .sizes = {{"gain", 2}}}, {variant});
  EXPECT_EQ(model.build()->parameter_count(), 6'163'712);
  EXPECT_EQ(model.support, nn::Support::all());
  const std::string config = models::format_hf_config(variant, model.sizes, {.context_length = 8});
  EXPECT_TRUE(contains(config, {R"("logit_scale": 2.0)"}));
  const StoredModel stored{.family = "variant",
                           .sizes = models::parse_hf_config(config, "there", {variant}).sizes};
  EXPECT_EQ(models::resolve_model({.flavor = "debugmodel"}, {variant}, stored).sizes, model.sizes);
}

/// Writes each of `parts` by its rules into one tensor, which must be `expected`, and reads random
/// regions of each back.
void expect_round_trip(const std::vector<std::pair<at::Tensor, std::vector<models::HfRule>>>& parts,
                       const at::Tensor& expected) {
  const models::ModelSizes sizes{.n_heads = 3, .n_kv_heads = 1, .head_dim = 4};
  const auto read_rows = [&](int64_t first, int64_t count) {
    return expected.narrow(0, first, count);
  };
  Random random(1);
  at::Tensor stored;
  for (const auto& [ours, rules] : parts) {
    const models::HfLayout layout =
        models::HfName{.rules = rules}.layout(ours.sizes().vec(), sizes);
    EXPECT_EQ(layout.stored_shape(), expected.sizes().vec());
    stored = layout.write(ours, stored);
    for (int trial = 0; trial < 20; ++trial) {
      parallel::Box box;
      at::Tensor region = ours;
      for (int64_t dim = 0; dim < ours.dim(); ++dim) {
        const int size = static_cast<int>(ours.size(dim));
        const int first = random.between(0, size - 1);
        box.offset.push_back(first);
        region = region.narrow(dim, first, box.size.emplace_back(random.between(1, size - first)));
      }
      EXPECT_TRUE(identical(layout.read(box, read_rows), region));
    }
  }
  EXPECT_TRUE(identical(stored, expected));
}

TEST(HfRules, FuseQueriesKeysAndValuesAsPhi3Does) {
  Random random(0);
  const at::Tensor q = random.normal({12, 5});
  const at::Tensor k = random.normal({4, 5});
  const at::Tensor v = random.normal({4, 5});
  const auto part = [](int64_t index) {
    return models::hf::concatenated(index, /*dim=*/0, [](const models::ModelSizes& sizes) {
      const int64_t keys = sizes.n_kv_heads * sizes.head_dim;
      return std::vector{sizes.n_heads * sizes.head_dim, keys, keys};
    });
  };
  const auto in_halves = [](const at::Tensor& rows) {
    return rows.view({-1, 2, 2, 5}).transpose(1, 2).reshape({-1, 5});
  };
  expect_round_trip(
      {{q, {models::hf::rotary(), part(0)}}, {k, {models::hf::rotary(), part(1)}}, {v, {part(2)}}},
      at::cat({in_halves(q), in_halves(k), v}));
  EXPECT_TRUE(fails([&] { std::ignore = models::HfName{.rules = {part(0)}}.layout({7, 5}, {}); },
                    {"hf_names", "7x5"}));
}

TEST(HfRules, StackInterleaveAndTransposeExpertsAsGptOssDoes) {
  using models::hf::interleaved;
  using models::hf::transposed;
  Random random(0);
  const at::Tensor gate = random.normal({3, 7, 5});
  const at::Tensor up = random.normal({3, 7, 5});
  expect_round_trip(
      {{gate, {interleaved(0, 1), transposed()}}, {up, {interleaved(1, 1), transposed()}}},
      at::stack({gate.mT(), up.mT()}, 3).flatten(2));
  expect_round_trip({{gate, {transposed()}}}, gate.mT());
  expect_round_trip(
      {{gate[0], {interleaved(0, 0), transposed()}}, {up[0], {interleaved(1, 0), transposed()}}},
      at::stack({gate[0].t(), up[0].t()}, 2).flatten(1));
  expect_round_trip(
      {{gate, {models::hf::concatenated(0, 1)}}, {up, {models::hf::concatenated(1, 1)}}},
      at::cat({gate, up}, 1));
}

}  // namespace
}  // namespace meshtrain::test
