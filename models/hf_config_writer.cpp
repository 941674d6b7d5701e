// Writes config.json, in the spellings of `transformers` 4, which version 5 reads too.

#include <algorithm>

#include "diagnostics/error.h"
#include "io/json.h"
#include "models/hf_config.h"
#include "models/hf_feed_forward.h"
#include "models/hf_fields.h"

namespace meshtrain::models {
namespace {

using io::Json;

Json rope_scaling_of(const ModelSizes& sizes) {
  Json rope{{"rope_type", sizes.rope_type}, {"factor", sizes.rope_scaling}};
  if (sizes.rope_type == "linear") return rope;
  const bool is_yarn = sizes.rope_type == "yarn";
  rope["original_max_position_embeddings"] = sizes.rope_original_context;
  rope[is_yarn ? "beta_slow" : "low_freq_factor"] = sizes.rope_slow_turns;
  rope[is_yarn ? "beta_fast" : "high_freq_factor"] = sizes.rope_fast_turns;
  if (sizes.rope_attention_factor != 0) rope["attention_factor"] = sizes.rope_attention_factor;
  if (sizes.rope_smooth_ramp) rope["truncate"] = false;
  return rope;
}

void add_windows(const ModelSizes& sizes, bool has_switch, Json& config) {
  const bool is_on = sizes.sliding_window > 0;
  config["sliding_window"] = is_on ? Json(sizes.sliding_window) : Json();
  if (has_switch) config["use_sliding_window"] = is_on;
  if (!is_on || (!has_switch && sizes.window_pattern.find('F') == std::string::npos)) return;
  for (int64_t layer = 0; layer < sizes.n_layers; ++layer) {
    const bool slides = sizes.window_of(layer) > 0;
    config["layer_types"].push_back(slides ? "sliding_attention" : "full_attention");
    if (slides && has_switch) config.emplace("max_window_layers", layer);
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
ModelSizes fixed_sizes(const Json& defaults, const ModelSizes& sizes) {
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
  fixed.settle_experts();
  return fixed;
}

/// Writes the keys that have a `hf_name`, and refuses a value that the class has no key for.
void add_named_keys(const HfClass& hf_class, const Json& defaults, const ModelSizes& sizes,
                    Json& config) {
  const io::Keys fixed = fixed_sizes(defaults, sizes).keys();
  const io::Keys of_experts = expert_keys();
  for (const io::Key& key : sizes.keys()) {
    if (defaults.contains(key.hf_name)) {
      config[key.hf_name] = as_json(key.value);
    } else if (!key.hf_name.empty() || key.name == "attention_sinks" ||
               of_experts.find(key.name) != nullptr) {
      const io::Value& only = fixed.find(key.name)->value;
      const bool is_unset = only == io::Value(false) || only == io::Value("");
      if (key.value != only) refuse_export(hf_class, key.name, is_unset ? "" : only.to_toml());
    }
  }
}

void add_experts(const HfClass& hf_class, const Json& defaults, const ModelSizes& sizes,
                 Json& config) {
  if (sizes.sliding_window > 0 && sizes.window_pattern.find('F') != std::string::npos)
    refuse_export(hf_class, "window_pattern");
  config.erase("layer_types");
  config.erase("max_window_layers");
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
  Json config{{"architectures", {hf_class.architecture}},
              {"model_type", hf_class.model_type},
              {"rope_theta", sizes.rope_theta}};
  if (!write_hf_activation(sizes, defaults, config))
    refuse_export(
        hf_class, "activation",
        defaults.contains("swiglu_limit") ? "\"clamped_swiglu\"" : R"("swiglu" or "geglu")");
  add_named_keys(hf_class, defaults, sizes, config);
  if (!sizes.rope_type.empty()) config["rope_scaling"] = rope_scaling_of(sizes);
  if (defaults.contains("sliding_window"))
    add_windows(sizes, defaults.contains("use_sliding_window"), config);
  if (has_experts) add_experts(hf_class, defaults, sizes, config);
  if (hf_class.write) hf_class.write(sizes, config);
  return config;
}

int64_t stretched(int64_t context, double factor) {
  return static_cast<int64_t>(std::min(static_cast<double>(context) * factor, 1e15));
}

}  // namespace

std::string format_hf_config(const Family& family, const ModelSizes& sizes,
                             const HfExtras& extras) {
  const auto id_or_null = [](const std::optional<int64_t>& id) { return id ? Json(*id) : Json(); };
  ModelSizes settled = sizes;
  settled.settle_rope();
  Json config = function_of(family, settled);
  config["max_position_embeddings"] = std::max(
      extras.context_length, stretched(settled.rope_original_context, settled.rope_scaling));
  config["bos_token_id"] = id_or_null(extras.bos_id);
  config["eos_token_id"] = id_or_null(extras.eos_id);
  if (extras.pad_id) config["pad_token_id"] = *extras.pad_id;
  config["torch_dtype"] = extras.dtype;
  return config.dump(2) + "\n";
}

std::string update_hf_config(std::string_view imported, const Family& family,
                             const ModelSizes& sizes, const HfExtras& extras) {
  const HfModel source = parse_hf_config(imported, "the imported config.json", {family});
  const Json before = function_of(family, source.sizes);
  const Json now = function_of(family, sizes);
  Json config = io::parse_json(imported);
  const auto changed = [&](const std::string& key) {
    return before.value(key, Json()) != now.value(key, Json());
  };

  // The context of a scaled RoPE may be implied by this key, which is about to change.
  const bool grows = extras.context_length > source.context_length;
  const bool rewrites_rope =
      changed("rope_theta") || changed("rope_scaling") || (grows && now.contains("rope_scaling"));
  int64_t context = std::max(source.context_length, extras.context_length);
  if (changed("rope_scaling")) {
    context = std::max(context, sizes.rope_original_context > 0
                                    ? stretched(sizes.rope_original_context, sizes.rope_scaling)
                                    : stretched(source.context_length,
                                                sizes.rope_scaling / source.sizes.rope_scaling));
  }
  config["max_position_embeddings"] = context;
  if (rewrites_rope) {
    for (const char* key :
         {"rope_parameters", "rope_scaling", "original_max_position_embeddings"}) {
      config.erase(key);
    }
    if (now.contains("rope_scaling")) config["rope_scaling"] = now["rope_scaling"];
    // The scalings of `transformers` fail on the null that it saves for a Mixtral.
    if (now.contains("head_dim")) config["head_dim"] = now["head_dim"];
  } else if (now.contains("rope_scaling") && config.value("rope_scaling", Json()).empty()) {
    config["rope_scaling"] = config["rope_parameters"];
  }
  config["rope_theta"] = sizes.rope_theta;

  for (const auto& [key, value] : before.items()) {
    if (!now.contains(key)) config.erase(key);
  }
  for (const auto& [key, value] : now.items()) {
    if (changed(key)) config[key] = value;
  }
  // Left as it was, a list of full layers would hide a window that was switched on.
  if (changed("sliding_window") && !now.contains("layer_types")) config.erase("layer_types");
  for (const auto& [key, value] : source.changes_on_export) config[key] = as_json(value);
  // The import has left the prediction layers out.
  for (const char* key : {"num_nextn_predict_layers", "num_mtp_layers"}) {
    if (config.contains(key)) config[key] = 0;
  }
  // These keys describe the source's files. A bare model's weights have gained the prefix of a full
  // one.
  config.erase("quantization_config");
  config.erase("transformers_weights");
  std::string bare = now["architectures"][0];
  bare = bare.substr(0, bare.rfind("ForCausalLM")) + "Model";
  if (config.value("architectures", Json()) == Json::array({bare}))
    config["architectures"] = now["architectures"];
  config["torch_dtype"] = extras.dtype;
  if (config.contains("dtype")) config["dtype"] = extras.dtype;
  return config.dump(2) + "\n";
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
