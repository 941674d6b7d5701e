#include "trainer/setup/model_sizes.h"

#include "diagnostics/error.h"
#include "trainer/config/keys.h"

namespace meshtrain::trainer {
namespace {

using models::ModelSizes;

ModelSizes flavor_sizes(const Config::Model& model) {
  std::vector<std::string> names;
  for (const auto& [name, sizes] : models::find_family(model.name).flavors) {
    if (lowercase(name) == lowercase(model.flavor)) return sizes;
    names.push_back(name);
  }
  throw InputError("model.flavor is \"", model.flavor, "\"; for ", model.name,
                   " it must be one of ", join(names));
}

ModelSizes overridden(ModelSizes sizes, const Config::Model& model) {
#define MESHTRAIN_OVERRIDE(key) sizes.key = model.key.value_or(sizes.key);
  MESHTRAIN_MODEL_SIZES(MESHTRAIN_OVERRIDE)
  return sizes;
}

/// Sizes that are not given, and that followed from others in `base`, go on following them.
void derive_missing(ModelSizes& sizes, const ModelSizes& base, const Config::Model& model) {
  if (!model.n_kv_heads && base.n_kv_heads == base.n_heads) sizes.n_kv_heads = sizes.n_heads;
  if (!model.head_dim && base.head_dim * base.n_heads == base.dim) {
    if (sizes.dim % sizes.n_heads != 0) {
      throw InputError("model.dim is ", sizes.dim, ", which model.n_heads = ", sizes.n_heads,
                       " does not divide. Change one of them, or set model.head_dim");
    }
    sizes.head_dim = sizes.dim / sizes.n_heads;
  }
  if (sizes.ffn_hidden_dim == 0) sizes.ffn_hidden_dim = ((8 * sizes.dim / 3) + 255) / 256 * 256;
  if (sizes.rope_scaling == 0) sizes.rope_scaling = 1;
}

void check(const ModelSizes& sizes) {
  if (sizes.vocab_size == 0) {
    throw InputError("model.vocab_size is not set, and there is no tokenizer to take it from");
  }
  if (sizes.n_kv_heads < 1 || sizes.n_heads % sizes.n_kv_heads != 0) {
    throw InputError("model.n_kv_heads is ", sizes.n_kv_heads,
                     "; it must divide model.n_heads = ", sizes.n_heads);
  }
  if (sizes.head_dim < 2 || sizes.head_dim % 2 != 0) {
    throw InputError("model.head_dim (by default dim / n_heads) is ", sizes.head_dim,
                     "; RoPE needs it to be even");
  }
  constexpr int64_t kMostLayers = 10000;
  if (sizes.n_layers > kMostLayers) {
    throw InputError("model.n_layers is ", sizes.n_layers, "; it must be at most ", kMostLayers);
  }
  constexpr int64_t kWidest = int64_t{1} << 22;
  if (std::max({sizes.dim, sizes.ffn_hidden_dim, sizes.n_heads, sizes.head_dim}) > kWidest ||
      sizes.n_heads * sizes.head_dim > kWidest) {
    throw InputError("model.dim, model.ffn_hidden_dim and n_heads * head_dim must each be at most ",
                     kWidest);
  }
}

}  // namespace

void resolve_sizes(Config::Model& model, const std::optional<StoredModel>& stored,
                   std::optional<int64_t> tokenizer_size) {
  ModelSizes base{.vocab_size = tokenizer_size.value_or(0)};
  if (!model.flavor.empty()) {
    base = flavor_sizes(model);
    for (const std::string& name : models::find_family(model.name).flavors_with_documents) {
      if (lowercase(name) == lowercase(model.flavor)) model.document_mask = true;
    }
  } else if (stored && !(model.dim && model.n_layers && model.n_heads)) {
    base = stored->sizes;
    if (model.name == Config().model.name) model.name = stored->family;
  } else if (stored) {
    base.vocab_size = stored->sizes.vocab_size;
  }
  model.name = models::find_family(model.name).name;
  ModelSizes sizes = overridden(base, model);
  std::vector<std::string> missing;
  if (sizes.dim == 0) missing.emplace_back("model.dim");
  if (sizes.n_layers == 0) missing.emplace_back("model.n_layers");
  if (sizes.n_heads == 0) missing.emplace_back("model.n_heads");
  if (!missing.empty()) {
    throw InputError("the model has no size. Set model.flavor (debugmodel is a small one), or ",
                     join(missing));
  }
  derive_missing(sizes, base, model);
  check(sizes);
#define MESHTRAIN_RESOLVE(key) model.key = sizes.key;
  MESHTRAIN_MODEL_SIZES(MESHTRAIN_RESOLVE)
}

ModelSizes sizes_of(const Config::Model& model) { return overridden({}, model); }

std::unique_ptr<nn::Model> build_model(const Config::Model& model) {
  const auto backend = model.attention_backend == "math" ? nn::AttentionBackend::kMath
                                                         : nn::AttentionBackend::kFlash;
  return models::find_family(model.name).build(sizes_of(model), backend);
}

void check_fits(const Config::Model& model, const StoredModel& stored, const Log& log) {
  std::vector<std::string> misfits;
  const auto compare = [&](const char* key, const Value& ours, const Value& theirs) {
    if (ours == theirs) return;
    const std::string difference = concat("model.", key, " is ", format_value(ours), " here and ",
                                          format_value(theirs), " there");
    if (std::holds_alternative<double>(ours)) {
      log.warn("the model differs from ", stored.origin, ": ", difference);
    } else {
      misfits.push_back(difference);
    }
  };
  compare("name", model.name, stored.family);
  const ModelSizes sizes = sizes_of(model);
#define MESHTRAIN_COMPARE(key) compare(#key, sizes.key, stored.sizes.key);
  MESHTRAIN_MODEL_SIZES(MESHTRAIN_COMPARE)
  if (!misfits.empty()) {
    throw InputError("the model does not fit ", stored.origin, ": ", join(misfits, "; "));
  }
}

}  // namespace meshtrain::trainer
