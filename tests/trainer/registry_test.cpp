#include "job/registry.h"

#include "job/format.h"
#include "job/parse.h"
#include "job/resolve.h"
#include "models/model_spec.h"
#include "optim/optimizer_spec.h"
#include "tests/support/checks.h"
#include "tests/support/open_model.h"

namespace meshtrain::test {
namespace {

using job::Config;

Config parse_registered(const std::string& toml, std::vector<std::string> flags = {}) {
  const job::Registry registry = job::Registry::built_in().with(open_registry());
  return job::parse_config(toml, "run.toml", job::extract_overrides(flags, registry), {}, registry);
}

models::ModelSpec model_of(const Config& config,
                           const std::optional<models::StoredModel>& stored = {}) {
  return models::resolve_model(config.model, config.registry.families, stored, 20);
}

optim::OptimizerSpec optimizer_of(const Config& config) {
  return optim::resolve_optimizer(config.optimizer, config.registry.optimizers);
}

io::Keys resolved_keys(const Config& config,
                       const std::optional<models::StoredModel>& stored = {}) {
  return model_of(config, stored).sizes.own;
}

TEST(Registry, AnOwnKeyComesFromTheUserThenTheFlavorOrCheckpointThenItsDefault) {
  const std::string sized = "model = {name = 'OPEN', dim = 8, n_layers = 1}";
  const std::string flavored = "model = {name = 'open', flavor = 'small'}";
  EXPECT_EQ(resolved_keys(parse_registered(sized)).text("label"), "none");
  EXPECT_EQ(resolved_keys(parse_registered(flavored)).text("label"), "of the flavor");
  EXPECT_EQ(resolved_keys(parse_registered(flavored, {"--model.label", "007"})).text("label"),
            "007");
  EXPECT_TRUE(resolved_keys(parse_registered(sized, {"--model.frozen-ends"})).flag("frozen_ends"));

  const models::StoredModel stored{
      .family = "open",
      .sizes = {.dim = 8, .n_layers = 1, .vocab_size = 20, .own = {{"count", 7}}}};
  EXPECT_EQ(resolved_keys(parse_registered(""), stored).integer("count"), 7);
  EXPECT_EQ(resolved_keys(parse_registered("model = {name = 'open', count = 3}"), stored)
                .integer("count"),
            3);
}

TEST(Registry, AResolvedFlavorWithoutHeadsCanBeReadBack) {
  Config config = parse_registered("model = {name = 'open', flavor = 'small'}");
  const models::ModelSpec model = model_of(config);
  config.model = model.keys;
  EXPECT_EQ(model_of(parse_registered(job::to_toml(config))).sizes, model.sizes);
}

TEST(Registry, AResolvedJobKeepsTheFlavorsOwnKeys) {
  const TempFolder folder;
  Config config = parse_registered(
      "model = {name = 'open', flavor = 'small', vocab_size = 257}\ntraining.seq_len = 4");
  config.run.dump_folder = folder / "runs";
  config.compute.device = job::DeviceKind::kCpu;
  config.data.dataset_path = folder.write("text.txt", "a few words");
  config.data.token_cache = folder / "tokens";
  EXPECT_TRUE(contains(job::resolve_job(config, 1).config_text(), {"label = \"of the flavor\""}));
}

TEST(Registry, OwnKeysAreCheckedAsTheBuiltInOnesAre) {
  EXPECT_TRUE(refuses([] { parse_registered("model = {name = 'open', count = 10}"); },
                      {"run.toml:1", "model.count is 10", "at least 1 and at most 9"}));
  EXPECT_TRUE(
      refuses([] { parse_registered("model = {name = 'open', count = 1.5}"); }, {"whole number"}));
  EXPECT_TRUE(refuses([] { parse_registered("model = {name = 'open', cuont = 1}"); },
                      {"mean model.count"}));
  EXPECT_TRUE(refuses([] { optimizer_of(parse_registered("optimizer.rate = 1")); },
                      {"optimizer.name = \"Normed\""}));
  EXPECT_TRUE(refuses([] { parse_registered("optimizer.name = 'SGD'"); }, {"AdamW, Muon, Normed"}));
  EXPECT_TRUE(refuses([] { resolved_keys(parse_registered("model.name = 'other'")); },
                      {"llama3, ", ", open"}));
}

TEST(Registry, MuonsKeysCountForMuonAndAreIgnoredBesideAnotherOptimizer) {
  const std::string keys = "optimizer.muon_momentum = 0.5\noptimizer.name = ";
  EXPECT_EQ(optimizer_of(parse_registered(keys + "'muon'")).keys.algorithm_keys,
            io::Values({{"muon_momentum", 0.5}, {"muon_lr_scale", "match_rms_adamw"}}));
  EXPECT_TRUE(optimizer_of(parse_registered(keys + "'adamw'")).keys.algorithm_keys.empty());
}

TEST(Registry, AProgramWithoutThemReadsASavedConfigWhole) {
  const Config config = parse_registered(
      "model = {name = 'open', count = 5}\noptimizer = {name = 'normed', rate = 2}");
  const std::string saved = job::to_toml(config);
  EXPECT_TRUE(contains(saved, {"count = 5\n", "name = \"Normed\"\n", "rate = 2.0\n"}));
  EXPECT_TRUE(job::differences(parse_registered(saved), config).empty());
  EXPECT_TRUE(refuses([&] { job::parse_config(saved, "saved"); }, {"optimizer.name"}));

  const Config foreign = job::parse_saved_config(saved, "saved");
  EXPECT_EQ(foreign.optimizer.algorithm_keys.at("rate"), io::Value(2.0));
  const auto changed = job::differences(foreign, parse_registered(saved, {"--model.count=6"}));
  ASSERT_EQ(changed.size(), 1);
  EXPECT_EQ(changed[0].key, "model.count");
}

TEST(Registry, AFamilysKeyHidesASharedOptionOfItsName) {
  job::Registry added = open_registry();
  const io::Values own{{"activation", "relu2"}, {"router_bias", 0.5}, {"swiglu_limit", 3}};
  for (const auto& [name, value] : own) added.families[0].keys.add({name, value});
  const job::Registry registry = job::Registry::built_in().with(added);
  const auto parse = [&](const std::string& toml) {
    return job::parse_config(toml, "run.toml", {}, {}, registry);
  };
  Config config = parse("model = {name = 'open', flavor = 'small', activation = 'tanh'}");
  const models::ModelSpec model = model_of(config);
  EXPECT_EQ(model.sizes.own.text("activation"), "tanh");
  EXPECT_EQ(model.sizes.own.real("router_bias"), 0.5);
  EXPECT_EQ(model.sizes.activation, "swiglu");
  EXPECT_FALSE(model.sizes.router_bias);

  config.model = model.keys;
  const std::string saved = job::to_toml(config);
  EXPECT_EQ(model_of(parse(saved)).sizes, model.sizes);
  const models::StoredModel stored{.family = "open", .sizes = model.sizes};
  EXPECT_EQ(model_of(parse("model = {name = 'open', flavor = 'small'}"), stored).sizes,
            model.sizes);
  EXPECT_EQ(job::parse_saved_config(saved, "saved").model.sizes, config.model.sizes);
  EXPECT_TRUE(refuses([&] { parse("model.activation = 'tanh'"); }, {"swiglu, geglu"}));
}

TEST(Registry, RefusesNamesAndKeysThatAreTaken) {
  const auto with = [](const std::function<void(job::Registry&)>& change) {
    return [change] {
      job::Registry registry = open_registry();
      change(registry);
      std::ignore = job::Registry::built_in().with(registry);
    };
  };
  EXPECT_TRUE(fails(with([](auto& own) { own.families[0].name = "Llama3"; }), {"Llama3", "taken"}));
  EXPECT_TRUE(fails(with([](auto& own) { own.families[0].keys.add({"dim", 1}); }), {"model.dim"}));
  EXPECT_TRUE(fails(with([](auto& own) { own.optimizers[0].keys.add({"A b", 1}); }), {"a-z"}));
  EXPECT_TRUE(
      fails(with([](auto& own) { own.optimizers[0].keys.add({"b", 1, "", 2}); }), {"range"}));
  EXPECT_TRUE(fails(with([](auto& own) { own.families[0].plan = nullptr; }), {"plan"}));
}

}  // namespace
}  // namespace meshtrain::test
