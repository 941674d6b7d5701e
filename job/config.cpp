#include "job/config.h"

#include <algorithm>
#include <array>

#include "diagnostics/text.h"
#include "models/model_spec.h"

namespace meshtrain::job {
namespace {

constexpr std::array<std::string_view, 14> kSections{"job",
                                                     "model",
                                                     "training",
                                                     "optimizer",
                                                     "lr_scheduler",
                                                     "parallelism",
                                                     "activation_checkpoint",
                                                     "checkpoint",
                                                     "validation",
                                                     "metrics",
                                                     "profiling",
                                                     "comm",
                                                     "debug",
                                                     "moe"};

/// A model's key that is not given comes from the flavor or the checkpoint, before its default.
io::Value stays_unset(const io::Key& /*key*/) { return {}; }
io::Value takes_default(const io::Key& key) { return key.value; }

/// Binds the keys that the families or the optimizers declare. Of two keys with one name, that of
/// the chosen owner counts. `given` may also hold keys of an owner that only another program has.
/// `fallback_of` returns what a key reads as while it is not given.
template <class Owner>
void declare_owned_keys(const std::vector<Owner>& owners, const std::string& chosen,
                        const std::string& section, io::Values& given,
                        io::Value (*fallback_of)(const io::Key&), io::Keys& keys) {
  const auto bind = [&](io::Key key, const std::string& owner) {
    key.owner = owner;
    if (keys.find(section + "." + key.name) == nullptr)
      keys.bind_override(section, key, given, fallback_of(key));
  };
  for (const bool is_chosen : {true, false}) {
    for (const Owner& owner : owners) {
      if ((lowercase(owner.name) == lowercase(chosen)) != is_chosen) continue;
      for (const io::Key& key : owner.keys) bind(key, owner.name);
    }
  }
  for (const auto& [name, value] : given) bind({.name = name, .value = value}, chosen);
}

}  // namespace

void Config::declare(io::Keys& keys) {
  const auto declare_each = [&](auto&... parts) { (parts.declare(keys), ...); };
  declare_each(run, model, data, validation, loss, optimizer, schedule, mesh, compute, health,
               checkpoint, metrics, profiling, comm);
  const models::Family* chosen = chosen_family();
  for (const io::Key& key : models::size_keys()) {
    const bool is_of_family = chosen != nullptr ? chosen->keys.find(key.name) != nullptr
                                                : model.sizes.contains(key.name) &&
                                                      models::family_may_redeclare(key.name);
    if (!is_of_family) keys.bind_override("model", key, model.sizes, stays_unset(key));
  }
  declare_owned_keys(registry.families, model.name, "model", model.sizes, stays_unset, keys);
  declare_owned_keys(registry.optimizers, optimizer.name, "optimizer", optimizer.algorithm_keys,
                     takes_default, keys);

  std::vector<std::string> families;
  families.reserve(registry.families.size());
  for (const models::Family& family : registry.families) families.push_back(family.name);
  keys.find("model.name")->help =
      "The family, by default that of imported weights: " + join(families);
  std::vector<std::string>& optimizers = keys.find("optimizer.name")->choices;
  for (const optim::Algorithm& algorithm : registry.optimizers)
    optimizers.push_back(algorithm.name);
  // A saved config may name an optimizer that only another program has.
  if (std::ranges::count(optimizers, optimizer.name) == 0) optimizers.push_back(optimizer.name);

  std::ranges::stable_sort(keys, {}, [](const io::Key& key) {
    return std::ranges::find(kSections, io::section_of(key.name));
  });
}

io::Path Config::initial_weights() const {
  const bool from_assets = checkpoint.initial_load_in_hf && checkpoint.initial_load_path.empty();
  return from_assets ? model.hf_assets_path : checkpoint.initial_load_path;
}

const models::Family* Config::chosen_family() const {
  for (const models::Family& family : registry.families) {
    if (lowercase(family.name) == lowercase(model.name)) return &family;
  }
  return nullptr;
}

bool Config::has_chosen(const std::string& owner) const {
  return lowercase(owner) == lowercase(model.name) || lowercase(owner) == lowercase(optimizer.name);
}

checkpoint::CheckpointFolder checkpoint_folder(const Config& config) {
  return checkpoint::CheckpointFolder(io::Path(config.run.dump_folder) / config.checkpoint.folder,
                                      config.checkpoint.storage);
}

}  // namespace meshtrain::job
