// Writes config.json, in the spellings of `transformers` 4, which version 5 reads too.

#include <algorithm>

#include "diagnostics/error.h"
#include "io/json.h"
#include "models/hf_config.h"
#include "models/hf_feed_forward.h"
#include "models/hf_fields.h"
#include "models/hf_rope.h"

namespace meshtrain::models {
namespace {

using io::Json;

void add_windows(const ModelSizes& sizes, const Json& defaults, Json& config) {
  const bool is_on = sizes.sliding_window > 0;
  const bool has_switch = defaults.contains("use_sliding_window");
  const bool lists_layers = defaults.contains("layer_types");
  // Such a class may build the mask of a window that no layer has, and then needs its size.
  config["sliding_window"] = lists_layers ? defaults["sliding_window"] : Json();
  if (is_on) config["sliding_window"] = sizes.sliding_window;
  if (has_switch) config["use_sliding_window"] = is_on;
  const bool is_mixed = sizes.window_pattern.find('F') != std::string::npos;
  if (!lists_layers && (!is_on || (!has_switch && !is_mixed))) return;
  for (int64_t layer = 0; layer < sizes.n_layers; ++layer) {
    const bool slides = sizes.window_of(layer) > 0;
    config["layer_types"].push_back(slides ? "sliding_attention" : "full_attention");
    if (slides && defaults.contains("max_window_layers"))
      config.emplace("max_window_layers", layer);
  }
}

/// Refuses the export of a model whose `key` the class cannot express. `needed` is the value that
/// it can, if there is one.
[[noreturn]] void refuse_export(const HfClass& hf_class, std::string_view key,
                                const std::string& needed = "") {
  throw InputError("model.", key, needed.empty() ? " is set" : " is not " + needed, ", but the ",
                   hf_class.model_type, " of `transformers` has no such setting, so the model ",
                   "cannot be exported. ", needed.empty() ? "Unset" : "Change",
                   " it, or choose another model.name");
}

/// Returns what a class computes where it has no key, for a model with these layers and experts.
ModelSizes fixed_sizes(const HfClass& hf_class, const Json& defaults, const ModelSizes& sizes) {
  ModelSizes fixed{
      .n_layers = sizes.n_layers,
      .num_experts = sizes.num_experts,
      .moe_inter_dim = sizes.moe_inter_dim,
      .num_shared_experts = defaults.contains("n_shared_experts") ? sizes.num_shared_experts : 0,
      .score_func = defaults.value("scoring_func", "softmax"),
      .route_norm = true};
  if (defaults.contains("decoder_sparse_step")) {  // Such a class lists its dense layers.
    fixed.n_dense_layers = sizes.n_dense_layers;
    fixed.moe_pattern = sizes.moe_pattern;
  }
  imply_hf_feed_forward(defaults, fixed);
  for (const auto& [name, value] : hf_class.implied) fixed.set(name, value);
  fixed.settle_experts();
  return fixed;
}

/// Writes the keys that have a `hf_name`, and refuses a value that the class has no key for.
void add_named_keys(const HfClass& hf_class, const Json& defaults, const ModelSizes& sizes,
                    Json& config) {
  const io::Keys fixed = fixed_sizes(hf_class, defaults, sizes).keys();
  const io::Keys of_experts = expert_keys();
  const io::Keys options = option_keys();
  for (const io::Key& key : sizes.keys()) {
    if (defaults.contains(key.hf_name)) {
      config[key.hf_name] = as_json(key.value);
    } else if (options.find(key.name) != nullptr || sizes.own.find(key.name) != nullptr) {
      continue;  // `check_reads_back` refuses the options, and a family writes its own keys.
    } else if (!key.hf_name.empty() || of_experts.find(key.name) != nullptr) {
      const io::Value& only = fixed.find(key.name)->value;
      const bool is_unset = only == io::Value(false) || only == io::Value("");
      if (key.value != only) refuse_export(hf_class, key.name, is_unset ? "" : only.to_toml());
    }
  }
}

void add_experts(const HfClass& hf_class, const Json& defaults, const ModelSizes& sizes,
                 Json& config) {
  if (!defaults.contains("layer_types")) {
    if (sizes.sliding_window > 0 && sizes.window_pattern.find('F') != std::string::npos)
      refuse_export(hf_class, "window_pattern");
    config.erase("layer_types");
    config.erase("max_window_layers");
  }
  if (defaults.contains("n_group") && sizes.num_experts < 2 * sizes.num_expert_groups) {
    throw InputError("model.num_expert_groups is ", sizes.num_expert_groups, " for ",
                     counted(sizes.num_experts, "expert"), ", but `transformers` needs two in a ",
                     "group, so the model cannot be exported");
  }
  config[hf_expert_count(defaults)] = sizes.num_experts;
  if (!defaults.contains("moe_intermediate_size"))
    config["intermediate_size"] = sizes.moe_inter_dim;
  if (!defaults.contains("decoder_sparse_step")) return;
  config["decoder_sparse_step"] = 1;
  config["mlp_only_layers"] = Json::array();
  for (int64_t layer = 0; layer < sizes.n_layers; ++layer) {
    if (!sizes.is_sparse(layer)) config["mlp_only_layers"].push_back(layer);
  }
}

/// Returns the keys that decide what the model computes.
Json function_of(const Family& family, ModelSizes sizes) {
  sizes.settle_rope();
  if (sizes.num_limited_groups == sizes.num_expert_groups)  // Then the groups limit nothing.
    sizes.num_limited_groups = sizes.num_expert_groups = 1;
  sizes.settle_experts();
  sizes.settle_activation();
  const bool has_experts = sizes.num_experts > 0;
  const HfClass hf_class = family.hf_class(has_experts);
  const Json defaults = hf_keys_of(family, hf_class);
  if (sizes.sliding_window > 0 && !defaults.contains("sliding_window"))
    refuse_export(hf_class, "sliding_window");
  if (has_experts != (hf_expert_count(defaults) != nullptr))
    refuse_export(hf_class, "num_experts", has_experts ? "" : "above 0");
  Json config{{"architectures", {hf_class.architecture}}, {"model_type", hf_class.model_type}};
  if (!write_hf_activation(sizes, defaults, config))
    refuse_export(
        hf_class, "activation",
        defaults.contains("swiglu_limit") ? "\"clamped_swiglu\"" : R"("swiglu" or "geglu")");
  add_named_keys(hf_class, defaults, sizes, config);
  write_hf_rope(sizes, defaults, config);
  if (defaults.contains("sliding_window")) add_windows(sizes, defaults, config);
  if (has_experts) add_experts(hf_class, defaults, sizes, config);
  if (hf_class.write) hf_class.write(sizes, config);
  return config;
}

/// Refuses a model with an option that does not come back from its config.json. That covers each
/// option that a class lacks, and each that it always has.
void check_reads_back(const std::string& text, const Family& family, ModelSizes sizes) {
  if (family.hf_classes.empty()) return;
  sizes.settle_rope();
  const ModelSizes read = parse_hf_config(text, "the exported config.json", {family}).sizes;
  const io::Keys theirs = read.spelled_out().shared_keys();
  const io::Keys ours = sizes.spelled_out().shared_keys();
  std::vector<std::string> names = option_keys().names();
  if (sizes.sliding_window > 0) names.emplace_back("window_pattern");
  const io::Keys plain = size_keys();
  const io::Keys as_read = read.shared_keys();
  for (const std::string& name : names) {
    if (ours.find(name)->value == theirs.find(name)->value) continue;
    const io::Value& only = as_read.find(name)->value;
    refuse_export(family.hf_class(sizes.num_experts > 0), name,
                  only == plain.find(name)->value ? "" : only.to_toml());
  }
}

int64_t stretched(int64_t context, double factor) {
  return static_cast<int64_t>(std::min(static_cast<double>(context) * factor, 1e15));
}

/// The keys that decide what the imported model computes, and those of the trained one.
struct Update {
  [[nodiscard]] bool changes(const std::string& key) const {
    return before.value(key, Json()) != now.value(key, Json());
  }

  Json before;
  Json now;
};

/// Returns the keys that share RoPE's frequencies out among the axes of an image. They change
/// nothing for text, and must outlast a change of RoPE.
Json rope_of_images(const Json& config) {
  Json found = Json::object();
  for (const char* spelling : {"rope_parameters", "rope_scaling"}) {
    const Json rope = config.value(spelling, Json());
    for (const char* key : {"mrope_section", "mrope_interleaved"}) {
      if (rope.contains(key)) found[key] = rope[key];
    }
  }
  return found;
}

/// Updates the context and RoPE of an imported config, for a model trained on `trained_context`.
void update_rope(const Update& update, const HfModel& source, const ModelSizes& sizes,
                 int64_t trained_context, Json& config) {
  const Json& now = update.now;
  int64_t context = std::max(source.context_length, trained_context);
  if (update.changes("rope_scaling")) {
    context = std::max(context, sizes.rope_original_context > 0
                                    ? stretched(sizes.rope_original_context, sizes.rope_scaling)
                                    : stretched(source.context_length,
                                                sizes.rope_scaling / source.sizes.rope_scaling));
  }
  config["max_position_embeddings"] = context;
  constexpr std::array kRopeKeys{"rope_theta", "rope_parameters", "rope_scaling",
                                 "original_max_position_embeddings", "partial_rotary_factor"};
  // The context of a scaled RoPE may have been implied by the key that has just changed.
  const bool loses_context =
      trained_context > source.context_length && now.contains("rope_scaling");
  if (loses_context ||
      std::ranges::any_of(kRopeKeys, [&](auto key) { return update.changes(key); })) {
    const Json of_images = rope_of_images(config);
    for (const char* key : kRopeKeys) {
      config.erase(key);
      if (now.contains(key)) config[key] = now[key];
    }
    if (!of_images.empty()) {
      config["rope_scaling"].emplace("rope_type", "default");
      config["rope_scaling"].update(of_images);
    }
    // The scalings of `transformers` fail on the null that it saves for a Mixtral.
    if (now.contains("head_dim")) config["head_dim"] = now["head_dim"];
  } else if (const Json parameters = config.value("rope_parameters", Json());
             now.contains("rope_scaling") && parameters.is_object() &&
             config.value("rope_scaling", Json()).empty()) {
    config["rope_scaling"] = parameters.value("full_attention", parameters);
  }
  for (const char* key : {"rope_theta", "rope_local_base_freq"}) {
    if (now.contains(key)) config[key] = now[key];
  }
}

}  // namespace

std::string format_hf_config(const Family& family, const ModelSizes& sizes,
                             const HfExtras& extras) {
  const auto id_or_null = [](const std::optional<int64_t>& id) { return id ? Json(*id) : Json(); };
  ModelSizes settled = sizes;
  settled.settle_rope();
  Json config = function_of(family, settled);
  config["max_position_embeddings"] = std::max<int64_t>(
      {1, extras.context_length, stretched(settled.rope_original_context, settled.rope_scaling)});
  config["bos_token_id"] = id_or_null(extras.bos_id);
  config["eos_token_id"] = id_or_null(extras.eos_id);
  // The default of some classes lies beyond a small vocabulary, and such a model would not load.
  config["pad_token_id"] = id_or_null(extras.pad_id);
  config["torch_dtype"] = extras.dtype;
  std::string text = config.dump(2) + "\n";
  check_reads_back(text, family, settled);
  return text;
}

std::string update_hf_config(std::string_view imported, const Family& family,
                             const ModelSizes& sizes, const HfExtras& extras) {
  const HfModel source = parse_hf_config(imported, "the imported config.json", {family});
  Json config = io::parse_json(imported);
  Json& of_text = source.is_multimodal ? config["text_config"] : config;
  const Update update{.before = function_of(family, source.sizes),
                      .now = function_of(family, sizes)};
  // A multimodal file that describes the model gains no second spelling of its RoPE.
  if (!source.is_multimodal || update.before != update.now ||
      extras.context_length > source.context_length) {
    update_rope(update, source, sizes, extras.context_length, of_text);
  }
  for (const auto& [key, value] : update.before.items()) {
    if (!update.now.contains(key)) of_text.erase(key);
  }
  for (const auto& [key, value] : update.now.items()) {
    if (update.changes(key)) of_text[key] = value;
  }
  // Left as it was, a list of full layers would hide a window that was switched on.
  if (update.changes("sliding_window") && !update.now.contains("layer_types"))
    of_text.erase("layer_types");
  if (update.changes("tie_word_embeddings")) config["tie_word_embeddings"] = sizes.tie_embeddings;
  for (const auto& [key, value] : source.changes_on_export) of_text[key] = as_json(value);
  // The import has left the prediction layers out.
  for (const char* key : {"num_nextn_predict_layers", "num_mtp_layers"}) {
    if (of_text.contains(key)) of_text[key] = 0;
  }
  // These keys describe the source's files. A bare model's weights have gained the prefix of a full
  // one.
  for (Json* part : {&config, &of_text}) {
    part->erase("quantization_config");
    part->erase("transformers_weights");
    for (const char* key : {"torch_dtype", "dtype"}) {
      if (part->contains(key)) (*part)[key] = extras.dtype;
    }
  }
  std::string bare = update.now["architectures"][0];
  bare = bare.substr(0, bare.rfind("ForCausalLM"));
  const Json classes = config.value("architectures", Json());
  if (!source.is_multimodal &&
      (classes == Json::array({bare + "Model"}) || classes == Json::array({bare + "TextModel"}))) {
    config["architectures"] = update.now["architectures"];
  }
  if (!source.is_multimodal) config["torch_dtype"] = extras.dtype;
  std::string text = config.dump(2) + "\n";
  check_reads_back(text, family, sizes);
  return text;
}

void add_hf_eos_id(std::string& text, int64_t id) {
  std::vector<int64_t> ids = hf_eos_ids(text);
  Json config = io::parse_json_or_null(text);
  if (!config.is_object() || std::ranges::count(ids, id) > 0) return;
  ids.push_back(id);
  config["eos_token_id"] = ids.size() == 1 ? Json(id) : Json(ids);
  text = config.dump(2) + "\n";
}

}  // namespace meshtrain::models
