#include "job/registry.h"

#include <set>

#include "diagnostics/error.h"
#include "job/ignored_keys.h"
#include "models/families.h"
#include "models/model_spec.h"
#include "optim/optimizer_spec.h"

namespace meshtrain::job {
namespace {

/// Returns the keys of the two sections that no family or optimizer may declare.
io::Keys reserved_keys(models::ModelKeys& model, optim::OptimizerKeys& optimizer) {
  io::Keys keys = io::Keys::of(model);
  optimizer.declare(keys);
  for (const io::Key& key : models::size_keys()) {
    if (!models::family_may_redeclare(key.name)) keys.bind_override("model", key, model.sizes, {});
  }
  return keys;
}

void check_declared_keys(const io::Keys& keys, const std::string& owner,
                         const std::string& section) {
  models::ModelKeys model;
  optim::OptimizerKeys optimizer;
  std::set<std::string> taken;
  for (const io::Key& key : reserved_keys(model, optimizer)) taken.insert(key.name);
  for (const IgnoredKey& key : ignored_keys()) taken.insert(key.name);
  for (const io::Key& key : keys) {
    const std::string name = concat(section, ".", key.name);
    if (key.name.empty() ||
        key.name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") != std::string::npos) {
      throw Error(owner, " declares the key ", name, ". Use only a-z, 0-9 and _");
    }
    if (!taken.insert(name).second)
      throw Error(owner, " declares the key ", name, ", which exists");
    // The config that a run saves could not be read back with such a default.
    if (key.value.is_unset() || !key.accept(key.value))
      throw Error(owner, " declares the key ", name, " with a default outside of its range");
  }
}

template <class Owner>
void add_all(std::vector<Owner>& known, const std::vector<Owner>& added,
             const std::string& section) {
  std::set<std::string> names{""};
  for (const Owner& owner : known) names.insert(lowercase(owner.name));
  for (const Owner& owner : added) {
    if (!names.insert(lowercase(owner.name)).second) {
      throw Error("\"", owner.name, "\" cannot be registered for ", section,
                  ".name: it is empty or taken");
    }
    check_declared_keys(owner.keys, owner.name, section);
    known.push_back(owner);
  }
}

}  // namespace

const Registry& Registry::built_in() {
  static const Registry registry = Registry().with(
      {.families = models::built_in_families(), .optimizers = optim::built_in_optimizers()});
  return registry;
}

Registry Registry::with(const Registry& added) const {
  for (const models::Family& family : added.families) {
    if (family.build && family.plan) continue;
    throw Error("the family ", family.name, " needs both `build` and `plan`");
  }
  for (const optim::Algorithm& algorithm : added.optimizers) {
    if (!algorithm.make) throw Error("the optimizer ", algorithm.name, " needs `make`");
  }
  Registry both = *this;
  add_all(both.families, added.families, "model");
  add_all(both.optimizers, added.optimizers, "optimizer");
  return both;
}

}  // namespace meshtrain::job
