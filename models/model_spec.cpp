#include "models/model_spec.h"

#include <algorithm>
#include <set>

#include "diagnostics/error.h"
#include "io/json.h"

namespace meshtrain::models {
namespace {

const Family& family_named(const std::string& name, const std::vector<Family>& families) {
  std::vector<std::string> names;
  for (const Family& family : families) {
    if (lowercase(family.name) == lowercase(name)) return family;
    names.push_back(family.name);
  }
  throw InputError("model.name is \"", name, "\"; it must be one of ", join(names));
}

void refuse_foreign_keys(const io::Values& given, const Family& family,
                         const std::vector<Family>& families) {
  const io::Keys shared = size_keys();
  for (const auto& [name, value] : given) {
    if (shared.find(name) != nullptr || family.keys.find(name) != nullptr) continue;
    for (const Family& owner : families) {
      if (owner.keys.find(name) == nullptr) continue;
      throw InputError("model.", name, " is a key of ", owner.name,
                       ". Drop it, or set model.name = \"", owner.name, "\"");
    }
    throw InputError("model.", name, " is not a key of ", family.name, ". Drop it");
  }
}

/// Returns what the keys that are not given come from.
ModelSizes base_sizes(const Family& family, const std::string& flavor,
                      const std::optional<StoredModel>& stored,
                      std::optional<int64_t> tokenizer_size) {
  if (flavor.empty() && stored) return stored->sizes;
  ModelSizes base = flavor.empty() ? family.default_sizes : family.flavor(flavor).sizes;
  if (flavor.empty()) base.vocab_size = tokenizer_size.value_or(0);
  if (!stored) return base;
  // Fine-tuned models differ from their flavor in these shapes, and in any key that sets none.
  const std::set<std::string> open_shapes{"vocab_size", "tie_embeddings", "attention_bias",
                                          "mlp_bias"};
  for (const io::Key& key : stored->sizes.keys()) {
    if ((key.sets_shape && !open_shapes.contains(key.name)) || base.own.find(key.name) != nullptr)
      continue;
    if (stored->sizes.own.find(key.name) != nullptr) base.own.add(key);
    base.set(key.name, key.value);
  }
  return base;
}

/// Returns `base` with all keys of the family, and with the values that are given.
ModelSizes overridden(const ModelSizes& base, const Family& family, const io::Values& given) {
  ModelSizes sizes = base;
  sizes.own = family.keys;
  for (const io::Key& key : sizes.keys()) {
    if (const auto found = given.find(key.name); found != given.end()) {
      const std::optional<io::Value> value = key.accept(found->second);
      if (!value) {
        throw InputError("model.", key.name, " is ", found->second.to_toml(), "; it must be ",
                         key.expectation());
      }
      sizes.set(key.name, *value);
    } else if (const io::Key* inherited = base.own.find(key.name)) {
      const std::optional<io::Value> value = key.accept(inherited->value);
      if (!value) {
        throw InputError("model.", key.name, " cannot take the value ", inherited->value.to_toml(),
                         " of its flavor or checkpoint. Set it");
      }
      sizes.set(key.name, *value);
    }
  }
  return sizes;
}

void check_has_size(const ModelSizes& sizes) {
  std::vector<std::string> missing;
  if (sizes.dim == 0) missing.emplace_back("model.dim");
  if (sizes.n_layers == 0) missing.emplace_back("model.n_layers");
  if (sizes.n_heads == 0) missing.emplace_back("model.n_heads");
  if (!missing.empty()) {
    throw InputError("the model has no size. Set model.flavor (debugmodel is a small one), or ",
                     join(missing));
  }
}

void check_heads(const ModelSizes& sizes) {
  if (sizes.n_kv_heads < 1 || sizes.n_heads % sizes.n_kv_heads != 0) {
    throw InputError("model.n_kv_heads is ", sizes.n_kv_heads,
                     "; it must divide model.n_heads = ", sizes.n_heads);
  }
  if (sizes.head_dim < 2 || sizes.head_dim % 2 != 0) {
    throw InputError("model.head_dim (by default dim / n_heads) is ", sizes.head_dim,
                     "; RoPE needs it to be even");
  }
}

void resolve_rope(ModelSizes& sizes, const ModelSizes& base, const io::Values& given,
                  int64_t context_length) {
  if (sizes.rope_type != base.rope_type) {  // Each type has other defaults.
    if (!given.contains("rope_slow_turns")) sizes.rope_slow_turns = 0;
    if (!given.contains("rope_fast_turns")) sizes.rope_fast_turns = 0;
  }
  const std::string type = sizes.rope_type;
  sizes.settle_rope();
  if (given.contains("rope_type") && sizes.rope_type.empty() && !given.contains("rope_scaling"))
    throw InputError("model.rope_type is \"", type, "\", which needs model.rope_scaling");
  // YaRN's ramp may be a step, as Kimi K2's is.
  const bool is_step = sizes.rope_type == "yarn" && sizes.rope_fast_turns == sizes.rope_slow_turns;
  if (sizes.rope_fast_turns != 0 && sizes.rope_fast_turns <= sizes.rope_slow_turns && !is_step) {
    throw InputError("model.rope_fast_turns is ", sizes.rope_fast_turns,
                     "; it must be above model.rope_slow_turns = ", sizes.rope_slow_turns);
  }
  for (const char* key : {"rope_short_factors", "rope_long_factors"}) {
    if (given.contains(key) && given.at(key) != io::Value(io::List()) && type != "longrope")
      throw InputError("model.", key, " is set, which needs model.rope_type = \"longrope\"");
  }
  if (sizes.rope_type != "yarn" && sizes.rope_type != "longrope") return;
  if (sizes.rope_type == "yarn" && sizes.rope_theta <= 1)
    throw InputError("model.rope_theta is ", sizes.rope_theta, "; YaRN needs it above 1");
  if (sizes.rope_original_context == 0) sizes.rope_original_context = context_length;
  if (sizes.rope_original_context == 0) {
    throw InputError("model.rope_type is \"", sizes.rope_type,
                     "\", which needs model.rope_original_context, the context before scaling");
  }
}

/// Checks the options that give each layer its RoPE.
void check_layer_rope(const ModelSizes& sizes) {
  const int64_t rotated = sizes.rotated_dim();
  if (sizes.rope_fraction != 1 && (rotated == 0 || rotated % 2 != 0)) {
    throw InputError("model.rope_fraction is ", sizes.rope_fraction, ", which makes ", rotated,
                     " of model.head_dim = ", sizes.head_dim,
                     "; RoPE needs an even number above 0");
  }
  if (sizes.rope_pattern.find_first_not_of("RN") != std::string::npos) {
    throw InputError("model.rope_pattern is \"", sizes.rope_pattern,
                     "\"; it must have only R, for a layer with RoPE, and N, for one without");
  }
  if (sizes.window_rope_scaling != 0 && sizes.window_rope_scaling != 1 && sizes.rope_type.empty()) {
    throw InputError("model.window_rope_scaling is ", sizes.window_rope_scaling,
                     ", which needs model.rope_scaling");
  }
  if (const ModelSizes windowed = sizes.with_window_rope();
      windowed.rope_type == "yarn" && windowed.rope_theta <= 1) {
    throw InputError("model.window_rope_theta is ", windowed.rope_theta, "; YaRN needs it above 1");
  }
}

void check_limits(const ModelSizes& sizes) {
  if (sizes.vocab_size == 0) {
    throw InputError("model.vocab_size is not set, and there is no tokenizer to take it from");
  }
  if (sizes.window_pattern.find_first_not_of("SF") != std::string::npos) {
    throw InputError("model.window_pattern is \"", sizes.window_pattern,
                     "\"; it must have only S, for a sliding window, and F, for full attention");
  }
  if (sizes.n_layers > kMostLayers) {
    throw InputError("model.n_layers is ", sizes.n_layers, "; it must be at most ", kMostLayers);
  }
  if (std::max({sizes.dim, sizes.ffn_hidden_dim, sizes.n_heads, sizes.head_dim}) > kWidest ||
      sizes.n_heads * sizes.head_dim > kWidest) {
    throw InputError("model.dim, model.ffn_hidden_dim and n_heads * head_dim must each be at most ",
                     kWidest);
  }
}

void check_routing(const ModelSizes& sizes) {
  const int64_t groups = sizes.num_expert_groups;
  if (sizes.num_limited_groups > groups) {
    throw InputError("model.num_limited_groups is ", sizes.num_limited_groups,
                     "; it must be at most model.num_expert_groups = ", groups);
  }
  if (sizes.num_experts % groups != 0) {
    throw InputError("model.num_expert_groups is ", groups,
                     "; it must divide model.num_experts = ", sizes.num_experts);
  }
  const int64_t open = sizes.num_experts / groups * sizes.num_limited_groups;
  if (sizes.top_k > open) {
    throw InputError("model.top_k is ", sizes.top_k, "; it must be at most ",
                     groups > 1 ? concat("the ", open, " experts in model.num_limited_groups")
                                : concat("model.num_experts = ", open));
  }
}

void resolve_activation(ModelSizes& sizes, const io::Values& given) {
  for (const char* key : {"swiglu_limit", "swiglu_alpha"}) {
    if (given.contains(key) && sizes.activation != "clamped_swiglu")
      throw InputError("model.", key,
                       R"( is set, which needs model.activation = "clamped_swiglu")");
  }
  sizes.settle_activation();
}

void resolve_shared_experts(ModelSizes& sizes, const ModelSizes& base, const io::Values& given) {
  if (!given.contains("shared_inter_dim") &&
      base.shared_inter_dim == base.num_shared_experts * base.moe_inter_dim)
    sizes.shared_inter_dim = 0;
  if (sizes.num_experts == 0 || sizes.num_shared_experts > 0) return;
  const bool asks_for_gate = given.contains("shared_expert_gate") && sizes.shared_expert_gate;
  if (asks_for_gate || given.contains("shared_inter_dim")) {
    throw InputError("model.", asks_for_gate ? "shared_expert_gate" : "shared_inter_dim",
                     " is set, which needs model.num_shared_experts");
  }
  sizes.shared_inter_dim = 0;
  sizes.shared_expert_gate = false;
}

void resolve_experts(ModelSizes& sizes, const ModelSizes& base, const io::Values& given) {
  if (sizes.moe_pattern.find_first_not_of("MD") != std::string::npos) {
    throw InputError("model.moe_pattern is \"", sizes.moe_pattern,
                     "\"; it must have only M, for a layer with experts, and D, for a dense one");
  }
  if (sizes.num_experts == 0 && !given.contains("num_experts")) {
    for (const io::Key& key : expert_keys()) {
      if (given.contains(key.name))
        throw InputError("model.", key.name, " is set, which needs model.num_experts");
    }
  }
  // A size that followed from another in `base` goes on following it.
  if (!given.contains("moe_inter_dim") && base.moe_inter_dim == base.ffn_hidden_dim)
    sizes.moe_inter_dim = 0;
  if (!given.contains("num_limited_groups") && base.num_limited_groups == base.num_expert_groups)
    sizes.num_limited_groups = 0;
  resolve_shared_experts(sizes, base, given);
  sizes.settle_experts();
  if (sizes.num_experts == 0) return;
  check_routing(sizes);
  constexpr double kMostElements = 0x1p44;
  if (static_cast<double>(sizes.num_experts * sizes.moe_inter_dim) *
          static_cast<double>(sizes.dim) >
      kMostElements)
    throw InputError("model.num_experts * moe_inter_dim * dim must be at most 2^44");
  check_width("model.num_shared_experts * moe_inter_dim", sizes.shared_inter_dim);
}

/// A single expert's normalised weight is always 1, so its router would get no gradient from the
/// text. Such a model is taken only if the key, the flavor or the stored weights define it so.
void resolve_single_expert_norm(ModelSizes& sizes, const Family& family, bool has_weights) {
  const io::Json hf_keys = io::parse_json(family.hf_class(/*with_experts=*/true).defaults);
  const bool export_needs_it =
      hf_keys.contains("num_experts_per_tok") && !hf_keys.contains("norm_topk_prob");
  if (has_weights || export_needs_it) {
    throw InputError(
        "model.top_k is 1, and ", has_weights ? "the stored model" : family.name,
        " normalises a token's weights. The one weight is then always 1, and the router learns "
        "nothing from the text. Raise model.top_k, or set model.route_norm = false",
        export_needs_it ? ", which `transformers` lacks for this family" : "");
  }
  sizes.route_norm = false;
}

/// Returns the sizes as a saved config has them, without the keys that are unset or do not apply.
/// An empty pattern stays where leaving it out would bring back that of `fallback`.
io::Values values_that_apply(const ModelSizes& sizes, const ModelSizes& fallback) {
  const io::Keys of_experts = expert_keys();
  const io::Keys otherwise = fallback.keys();
  io::Values values;
  for (const io::Key& key : sizes.keys()) {
    const bool is_zero = key.value == io::Value(0) || key.value == io::Value(0.0);
    const bool is_empty = key.value == io::Value("") || key.value == io::Value(io::List());
    const io::Key* other = otherwise.find(key.name);
    const bool overrides = other != nullptr && other->value != key.value && key.accept(key.value);
    const bool is_unset = (is_empty && !overrides) || (is_zero && !key.accept(key.value));
    const bool applies = sizes.num_experts > 0 || of_experts.find(key.name) == nullptr;
    if (sizes.own.find(key.name) != nullptr || (applies && !is_unset)) values[key.name] = key.value;
  }
  return values;
}

ModelSizes resolve_sizes(const Family& family, const ModelSizes& base, const io::Values& given,
                         const std::optional<StoredModel>& stored) {
  ModelSizes sizes = overridden(base, family, given);
  if (!family.has_attention && sizes.n_heads == 0) sizes.n_heads = 1;
  check_has_size(sizes);
  if (sizes.ffn_hidden_dim == 0) sizes.ffn_hidden_dim = ((8 * sizes.dim / 3) + 255) / 256 * 256;
  family.derive_sizes(sizes, base, given);
  if (family.has_attention) check_heads(sizes);
  resolve_rope(sizes, base, given, stored ? stored->context_length : 0);
  check_layer_rope(sizes);
  check_limits(sizes);
  io::Values shared = given;
  for (const io::Key& key : family.keys) shared.erase(key.name);
  resolve_activation(sizes, shared);
  resolve_experts(sizes, base, shared);
  if (sizes.top_k == 1 && sizes.num_experts > 1 && sizes.route_norm && base.top_k != 1 &&
      !shared.contains("route_norm")) {
    resolve_single_expert_norm(sizes, family, stored.has_value());
  }
  return sizes;
}

}  // namespace

std::unique_ptr<nn::Model> ModelSpec::build() const {
  const auto backend =
      keys.attention_backend == "math" ? nn::AttentionBackend::kMath : nn::AttentionBackend::kFlash;
  std::unique_ptr<nn::Model> built = family->build(sizes, backend);
  if (!built || built->unit_count() == 0) throw Error("the family ", keys.name, " built no units");
  for (nn::Parameter* parameter : built->parameters()) {
    const bool is_drawn_matrix = parameter->shape().size() > 1 && parameter->init().std > 0;
    if (keys.init_std && is_drawn_matrix) {
      parameter->set_init({.mean = parameter->init().mean, .std = *keys.init_std});
    }
  }
  return built;
}

ModelSpec resolve_model(const ModelKeys& keys, const std::vector<Family>& families,
                        const std::optional<StoredModel>& stored,
                        std::optional<int64_t> tokenizer_size) {
  const bool takes_stored_family =
      stored && keys.name == ModelKeys().name && (keys.flavor.empty() || !keys.name_is_given);
  const Family& family = family_named(takes_stored_family ? stored->family : keys.name, families);
  refuse_foreign_keys(keys.sizes, family, families);
  ModelSizes base = base_sizes(family, keys.flavor, stored, tokenizer_size);
  base.settle_rope();
  ModelSpec spec{.family = std::make_shared<const Family>(family),
                 .sizes = resolve_sizes(family, base, keys.sizes, stored),
                 .keys = keys};
  spec.keys.name = family.name;
  spec.keys.sizes = values_that_apply(
      spec.sizes, keys.flavor.empty() ? family.default_sizes : family.flavor(keys.flavor).sizes);
  if (!keys.flavor.empty() && family.flavor(keys.flavor).document_mask)
    spec.keys.document_mask = true;
  const std::unique_ptr<nn::Model> built = spec.build();
  spec.has_experts = !nn::expert_layers(*built).empty();
  spec.support = built->support();
  return spec;
}

}  // namespace meshtrain::models
