// Compares a model with the stored one that it starts from.

#include "diagnostics/error.h"
#include "models/model_spec.h"

namespace meshtrain::models {
namespace {

std::string difference(const std::string& key, const io::Value& ours, const io::Value& theirs) {
  return concat("model.", key, " is ", ours.to_toml(), " here and ", theirs.to_toml(), " there");
}

/// Compares either the keys that set shapes, or the others.
std::vector<std::string> differing_keys(const ModelSizes& ours, const ModelSizes& theirs,
                                        bool of_shapes) {
  const io::Keys others = theirs.keys();
  const io::Keys ours_in_full = ours.spelled_out().keys();
  const io::Keys theirs_in_full = theirs.spelled_out().keys();
  std::vector<std::string> found;
  for (const io::Key& key : ours.keys()) {
    const io::Key* other = others.find(key.name);
    if (key.sets_shape != of_shapes || other == nullptr || other->value == key.value) continue;
    if (ours_in_full.find(key.name)->value == theirs_in_full.find(key.name)->value) continue;
    // The details of a RoPE scaling that only one has say nothing more than its type.
    const bool is_detail = key.name.starts_with("rope_") && key.name != "rope_theta" &&
                           key.name != "rope_scaling" && key.name != "rope_type" &&
                           key.name != "rope_fraction" && key.name != "rope_pattern";
    if (of_shapes || !is_detail || ours.rope_type == theirs.rope_type)
      found.push_back(difference(key.name, key.value, other->value));
  }
  return found;
}

}  // namespace

void check_fits(const ModelSpec& model, const StoredModel& stored, const Log& log) {
  ModelSizes sizes = model.sizes;
  // Without dense layers no tensor has this width, and a Mixtral's config.json does not keep it.
  if (sizes.sparse_layers() == sizes.n_layers) sizes.ffn_hidden_dim = stored.sizes.ffn_hidden_dim;
  std::vector<std::string> misfits = differing_keys(sizes, stored.sizes, /*of_shapes=*/true);
  if (model.keys.name != stored.family)
    misfits.insert(misfits.begin(), difference("name", model.keys.name, stored.family));
  if (!misfits.empty()) {
    throw InputError("the model does not fit ", stored.origin, ": ", join(misfits, "; "),
                     sizes.vocab_size > stored.sizes.vocab_size
                         ? ". To grow the vocabulary, start a new run from those weights with "
                           "checkpoint.initial_load_path"
                         : "");
  }
  for (const std::string& changed : differing_keys(sizes, stored.sizes, /*of_shapes=*/false))
    log.warn("the model differs from ", stored.origin, ": ", changed);
}

void warn_of_overruled_flavor(const ModelSpec& model, const StoredModel& stored, const Log& log) {
  if (model.keys.flavor.empty()) return;
  ModelSizes flavor = model.family->flavor(model.keys.flavor).sizes;
  flavor.settle_rope();
  flavor.settle_experts();
  flavor.settle_activation();
  flavor.own = stored.sizes.own;  // The family's keys that a flavor sets do not give way.
  // A setting in which the run differs from what is stored was given, and `check_fits` names it.
  const io::Keys run = model.sizes.keys();
  for (const io::Key& key : stored.sizes.keys()) {
    const io::Key* ours = run.find(key.name);
    if (ours != nullptr && ours->value != key.value) flavor.set(key.name, key.value);
  }
  const std::vector<std::string> overruled =
      differing_keys(flavor, stored.sizes, /*of_shapes=*/false);
  if (overruled.empty()) return;
  log.warn("model.flavor = \"", model.keys.flavor, "\" differs from ", stored.origin,
           ", whose settings are taken: ", join(overruled, "; "));
}

}  // namespace meshtrain::models
