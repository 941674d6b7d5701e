#include "trainer/setup/registry.h"

#include "apps/train/compare/layout_runs.h"
#include "tests/support/checks.h"
#include "tests/support/open_model.h"
#include "trainer/config/format.h"
#include "trainer/config/keys.h"
#include "trainer/config/parse.h"
#include "trainer/setup/model_sizes.h"

namespace meshtrain::test {
namespace {

using trainer::Config;

Config parse_registered(const std::string& toml, std::vector<std::string> flags = {}) {
  const Config defaults = open_registry().default_config();
  return trainer::parse_config(toml, "run.toml", trainer::extract_overrides(flags, defaults), {},
                               defaults);
}

io::Settings resolved_keys(Config config, const std::optional<trainer::StoredModel>& stored = {}) {
  trainer::resolve_sizes(config.model, stored, 20);
  return trainer::sizes_of(config.model).own;
}

TEST(Registry, AnOwnKeyComesFromTheUserThenTheFlavorOrCheckpointThenItsDefault) {
  const std::string sized = "model = {name = 'OPEN', dim = 8, n_layers = 1}";
  const std::string flavored = "model = {name = 'open', flavor = 'small'}";
  EXPECT_EQ(resolved_keys(parse_registered(sized)).text("label"), "none");
  EXPECT_EQ(resolved_keys(parse_registered(flavored)).text("label"), "of the flavor");
  EXPECT_EQ(resolved_keys(parse_registered(flavored, {"--model.label", "007"})).text("label"),
            "007");
  EXPECT_TRUE(resolved_keys(parse_registered(sized, {"--model.frozen-ends"})).flag("frozen_ends"));

  const trainer::StoredModel stored{
      .family = "open",
      .sizes = {.dim = 8, .n_layers = 1, .vocab_size = 20, .own = {{"count", 7}}}};
  EXPECT_EQ(resolved_keys(parse_registered(""), stored).integer("count"), 7);
  EXPECT_EQ(resolved_keys(parse_registered("model = {name = 'open', count = 3}"), stored)
                .integer("count"),
            3);
}

TEST(Registry, AResolvedFlavorWithoutHeadsCanBeReadBack) {
  Config config = parse_registered("model = {name = 'open', flavor = 'small'}");
  trainer::resolve_sizes(config.model, std::nullopt, std::nullopt);
  Config saved = parse_registered(trainer::to_toml(config));
  trainer::resolve_sizes(saved.model, std::nullopt, std::nullopt);
  EXPECT_EQ(trainer::sizes_of(saved.model), trainer::sizes_of(config.model));
}

TEST(Registry, ComparedLayoutsKeepTheFlavorsOwnKeys) {
  const TempFolder folder;
  Config config = parse_registered(
      "model = {name = 'open', flavor = 'small', vocab_size = 257}\ntraining.seq_len = 4");
  config.job = {.dump_folder = folder / "runs", .device = "cpu"};
  config.training.dataset_path = folder.write("text.txt", "a few words");
  config.training.token_cache = folder / "tokens";
  EXPECT_TRUE(contains(trainer::to_toml(app::configs_for_layouts(config, {"fsdp=1"}).at(0)),
                       {"label = \"of the flavor\""}));
}

TEST(Registry, OwnKeysAreCheckedAsTheBuiltInOnesAre) {
  EXPECT_TRUE(refuses([] { parse_registered("model = {name = 'open', count = 10}"); },
                      {"run.toml:1", "model.count is 10", "at least 1 and at most 9"}));
  EXPECT_TRUE(
      refuses([] { parse_registered("model = {name = 'open', count = 1.5}"); }, {"whole number"}));
  EXPECT_TRUE(refuses([] { parse_registered("model = {name = 'open', cuont = 1}"); },
                      {"mean model.count"}));
  EXPECT_TRUE(
      refuses([] { parse_registered("optimizer.rate = 1"); }, {"optimizer.name = \"Normed\""}));
  EXPECT_TRUE(refuses([] { parse_registered("optimizer.name = 'SGD'"); }, {"AdamW, Muon, Normed"}));
  EXPECT_TRUE(refuses([] { resolved_keys(parse_registered("model.name = 'other'")); },
                      {"deepseek_v3, open"}));
}

TEST(Registry, AProgramWithoutThemReadsASavedConfigWhole) {
  const Config config = parse_registered(
      "model = {name = 'open', count = 5}\noptimizer = {name = 'normed', rate = 2}");
  const std::string saved = trainer::to_toml(config);
  EXPECT_TRUE(contains(saved, {"count = 5\n", "name = \"Normed\"\n", "rate = 2.0\n"}));
  EXPECT_TRUE(trainer::differences(parse_registered(saved), config).empty());
  EXPECT_TRUE(refuses([&] { trainer::parse_config(saved, "saved"); }, {"optimizer.name"}));

  const Config foreign = trainer::parse_saved_config(saved, "saved");
  EXPECT_EQ(trainer::own_settings(foreign.optimizer).real("rate"), 2);
  const auto changed = trainer::differences(foreign, parse_registered(saved, {"--model.count=6"}));
  ASSERT_EQ(changed.size(), 1);
  EXPECT_EQ(changed[0].key, "model.count");
}

TEST(Registry, RefusesNamesAndKeysThatAreTaken) {
  const auto with = [](const std::function<void(trainer::Registry&)>& change) {
    return [change] {
      trainer::Registry registry = open_registry();
      change(registry);
      std::ignore = registry.default_config();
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
