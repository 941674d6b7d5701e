#include "models/hf_config.h"

#include <algorithm>
#include <set>

#include "diagnostics/error.h"
#include "io/json.h"
#include "models/hf_feed_forward.h"
#include "models/hf_fields.h"
#include "models/hf_rope.h"

namespace meshtrain::models {
namespace {

using io::Json;

/// No list with an entry for each layer is made longer than this. `resolve_model` refuses such
/// models.
constexpr int64_t kMostHfLayers = 1 << 16;

io::Value read_value(const HfFields& config, const io::Key& key) {
  const char* name = key.hf_name.c_str();
  if (key.value.get_if<bool>() != nullptr) return config.get<bool>(name, false);
  if (key.value.get_if<std::string>() != nullptr) return config.get<std::string>(name);
  const std::set<std::string> optional{"num_key_value_heads",   "head_dim", "rms_norm_eps",
                                       "moe_intermediate_size", "n_group",  "topk_group"};
  const bool may_be_absent = key.accept(0) || optional.contains(name);
  if (key.value.get_if<double>() != nullptr)
    return may_be_absent ? config.get_or_zero<double>(name) : config.get<double>(name);
  return may_be_absent ? config.get_or_zero<int64_t>(name) : config.get<int64_t>(name);
}

/// Reads the keys that have a `hf_name`. As in `transformers`, a class ignores those that it lacks.
ModelSizes read_named_keys(const HfFields& config, const Json& defaults, const Family& family) {
  ModelSizes sizes;
  sizes.inherit_options(family.default_sizes);
  for (const io::Key& key : family.keys) {
    if (!key.hf_name.empty() || family_may_redeclare(key.name)) sizes.own.add(key);
  }
  for (const io::Key& key : sizes.keys()) {
    if (defaults.contains(key.hf_name)) sizes.set(key.name, read_value(config, key));
  }
  sizes.n_kv_heads = config.get<int64_t>("num_key_value_heads", sizes.n_heads);
  sizes.head_dim = config.get<int64_t>("head_dim", sizes.dim / sizes.n_heads);
  sizes.norm_eps = config.get<double>("rms_norm_eps", 1e-6);
  return sizes;
}

/// Mistral has a window in every layer, and Qwen from `max_window_layers` on, if it is switched on.
/// `layer_types` overrides both. The classes with experts have it in all layers or in none, unless
/// their defaults list `layer_types`. With `sliding_window_pattern`, every Nth layer is full.
void read_windows(const HfFields& config, const Json& defaults, ModelSizes& sizes) {
  const bool has_switch = defaults.contains("use_sliding_window");
  // Qwen's switch also overrules `layer_types`. SmolLM3's only decides what that is by default.
  const bool is_listed = config.has("layer_types") && defaults.contains("layer_types") &&
                         !defaults.contains("max_window_layers");
  const bool is_on = !has_switch || is_listed || config.get<bool>("use_sliding_window", false);
  const int64_t window = is_on ? config.get<int64_t>("sliding_window", 0) : 0;
  const bool is_uniform = hf_expert_count(defaults) != nullptr && !defaults.contains("layer_types");
  if (is_uniform) sizes.sliding_window = window;
  if (window == 0 || is_uniform) return;
  std::string pattern;
  if (config.has("layer_types")) {
    for (const Json& type : config.raw("layer_types")) {
      if (type != "full_attention" && type != "sliding_attention") break;
      pattern += type == "full_attention" ? 'F' : 'S';
    }
    if (std::ssize(pattern) != sizes.n_layers) {
      config.refuse("layer_types", R"("full_attention" or "sliding_attention" for each layer)");
    }
  } else if (defaults.contains("sliding_window_pattern")) {
    const auto period = config.get<int64_t>("sliding_window_pattern");
    for (int64_t layer = 1; layer <= std::min(sizes.n_layers, kMostHfLayers); ++layer)
      pattern += layer % period == 0 ? 'F' : 'S';
  } else {
    const int64_t layers = std::min(sizes.n_layers, kMostHfLayers);
    pattern.assign(
        has_switch ? std::min(layers, config.get_or_zero<int64_t>("max_window_layers")) : 0, 'F');
    pattern.resize(layers, 'S');
  }
  if (pattern.find('S') == std::string::npos) return;
  sizes.sliding_window = window;
  if (pattern.find('F') != std::string::npos) sizes.window_pattern = pattern;
}

/// In Qwen's models every Nth layer is sparse, unless it is listed as dense.
std::string read_layer_pattern(const HfFields& config, int64_t layers) {
  const auto step = config.get<int64_t>("decoder_sparse_step");
  const Json dense = config.raw("mlp_only_layers");
  if (!dense.is_null() && !dense.is_array()) config.refuse("mlp_only_layers", "a list of layers");
  std::set<int64_t> listed;
  for (const Json& layer : dense) {
    if (!layer.is_number_integer()) config.refuse("mlp_only_layers", "a list of layers");
    listed.insert(layer.get<int64_t>());
  }
  std::string pattern;
  for (int64_t layer = 0; layer < layers; ++layer)
    pattern += (layer + 1) % step == 0 && !listed.contains(layer) ? 'M' : 'D';
  return pattern;
}

/// Completes the experts' sizes. `given` is the file without the defaults, and `config` with them.
void read_experts(const HfFields& given, const HfFields& config, const Json& defaults,
                  ModelSizes& sizes) {
  const auto* spelled =
      std::ranges::find_if(kHfExpertCounts, [&](auto key) { return given.has(key); });
  sizes.num_experts = config.get_or_zero<int64_t>(
      spelled == kHfExpertCounts.end() ? hf_expert_count(defaults) : *spelled);
  if (sizes.num_expert_groups <= 1) sizes.num_limited_groups = 0;
  sizes.score_func = defaults.value("scoring_func", "softmax");
  if (!defaults.contains("norm_topk_prob")) sizes.route_norm = true;
  if (sizes.n_layers > kMostHfLayers) return;
  if (defaults.contains("decoder_sparse_step"))
    sizes.moe_pattern = read_layer_pattern(config, sizes.n_layers);
  sizes.settle_experts();
}

std::pair<const Family*, const HfClass*> find_class(const HfFields& config,
                                                    const std::vector<Family>& known) {
  std::vector<std::string> types;
  for (const Family& family : known) {
    for (const HfClass& hf_class : family.hf_classes) {
      if (types.emplace_back(hf_class.model_type) == config.get<std::string>("model_type"))
        return {&family, &hf_class};
    }
  }
  config.refuse("model_type", join(types, " or "));
}

/// Returns the text model's part of a multimodal config, or nothing if it is not one. The outer
/// config decides on the tying of the head, and on the end tokens.
std::optional<HfFields> text_config_of(const HfFields& outer, const std::string& origin,
                                       const std::vector<Family>& known) {
  const Json type = outer.raw("model_type");
  std::vector<std::string> text_types;
  for (const Family& family : known) {
    for (const HfClass& hf_class : family.hf_classes) {
      if (type.is_string() &&
          std::ranges::count(hf_class.multimodal_types, type.get<std::string>()) > 0)
        text_types.push_back(hf_class.model_type);
    }
  }
  if (text_types.empty()) return std::nullopt;
  if (!outer.has("text_config")) outer.refuse("text_config", "an object");
  Json text = outer.child("text_config").object();
  text.emplace("model_type", text_types.front());
  for (const char* key :
       {"tie_word_embeddings", "eos_token_id", "quantization_config", "auto_map"}) {
    if (outer.has(key)) text[key] = outer.raw(key);
  }
  HfFields fields(std::move(text), concat("\"text_config\" of ", origin));
  if (std::ranges::count(text_types, fields.get<std::string>("model_type")) == 0)
    fields.refuse("model_type", join(text_types, " or "));
  return fields;
}

void refuse_other_functions(const HfFields& config) {
  config.expect("is_causal", true);
  if (!config.raw("per_layer_config").empty()) config.refuse("per_layer_config", "null");
}

HfQuantization read_quantization(const HfFields& config) {
  if (!config.has("quantization_config")) return {};
  const HfFields settings = config.child("quantization_config");
  if (settings.raw("quant_method") == "mxfp4") return {.format = HfQuantization::Format::kMxfp4};
  // Other methods may round the weights as they load, so plain tensors would prove nothing.
  if (settings.raw("quant_method") != "fp8") {
    config.refuse("quantization_config",
                  R"(the "quant_method" "fp8" or "mxfp4". Convert the weights to bfloat16. If )"
                  "they are converted already, remove the key");
  }
  const Json block = settings.object().value("weight_block_size", Json::array({128, 128}));
  if (block.is_null()) return {.format = HfQuantization::Format::kFp8};
  const auto is_width = [](const Json& n) {
    return n.is_number_integer() && n > 0 && n <= kWidest;
  };
  if (!block.is_array() || block.size() != 2 || !std::ranges::all_of(block, is_width))
    settings.refuse("weight_block_size", "two positive whole numbers, or null");
  return {.format = HfQuantization::Format::kFp8, .block = block.get<std::array<int64_t, 2>>()};
}

std::vector<std::string> warnings_for(const HfFields& config, const std::string& origin) {
  std::vector<std::string> warnings;
  const auto warn_unless_zero = [&](const char* key, const char* instead) {
    if (config.get_or_zero<double>(key) == 0) return;
    warnings.push_back(
        concat(origin, ": \"", key, "\" is ", config.raw(key), ", but meshtrain ", instead));
  };
  for (const char* key : {"attention_dropout", "resid_pdrop", "embd_pdrop"})
    warn_unless_zero(key, "trains without dropout");
  warn_unless_zero("router_jitter_noise", "routes without noise");
  if (config.raw("auto_map").contains("AutoModelForCausalLM")) {
    warnings.push_back(concat(origin, ": \"auto_map\" names code of the model's own, which ",
                              "meshtrain does not run. It trains a plain ",
                              config.raw("model_type")));
  }
  return warnings;
}

std::vector<int64_t> ids_in(const Json& ids) {
  std::vector<int64_t> found;
  for (const Json& id : ids) {  // A number iterates as a list of itself.
    if (id.is_number_unsigned() && id <= INT32_MAX) found.push_back(id.get<int64_t>());
  }
  return found;
}

}  // namespace

Json as_json(const io::Value& value) {
  if (const auto* flag = value.get_if<bool>()) return *flag;
  if (const auto* integer = value.get_if<int64_t>()) return *integer;
  if (const auto* real = value.get_if<double>()) return *real;
  return std::get<std::string>(value);
}

Json hf_keys_of(const Family& family, const HfClass& hf_class) {
  Json keys = io::parse_json(hf_class.defaults);
  for (const char* in_every_class :
       {"hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads",
        "head_dim", "intermediate_size", "vocab_size", "rms_norm_eps", "tie_word_embeddings"}) {
    keys.emplace(in_every_class, nullptr);
  }
  for (const io::Key& key : family.keys) {
    if (!key.hf_name.empty()) keys.emplace(key.hf_name, as_json(key.value));
  }
  return keys;
}

const char* hf_expert_count(const Json& keys) {
  const auto* found =
      std::ranges::find_if(kHfExpertCounts, [&](auto key) { return keys.contains(key); });
  return found == kHfExpertCounts.end() ? nullptr : *found;
}

void read_window_of_all_layers(const HfFields& config, HfModel& model) {
  model.sizes.sliding_window = config.get<int64_t>("sliding_window", 0);
  model.sizes.window_pattern.clear();
}

std::string read_hf_config_text(const io::Path& file) {
  return io::read_text(file, int64_t{16} << 20, "a model's config");
}

HfModel read_hf_config(const io::Path& file, const std::vector<Family>& known) {
  const std::string text = read_hf_config_text(file);
  const HfFields given(io::parse_json_or_null(text), file.string());
  refuse_two_rope_bases(text_config_of(given, file.string(), known).value_or(given), file.string());
  if (given.raw("transformers_weights") != "model.safetensors.index.json")
    given.expect("transformers_weights", "model.safetensors");
  return parse_hf_config(text, file.string(), known);
}

HfModel parse_hf_config(std::string_view text, const std::string& origin,
                        const std::vector<Family>& known) {
  const HfFields outer(io::parse_json_or_null(text), origin);
  const std::optional<HfFields> inner = text_config_of(outer, origin, known);
  const HfFields& given = inner ? *inner : outer;
  const auto [family, hf_class] = find_class(given, known);
  const Json defaults = hf_keys_of(*family, *hf_class);
  const HfFields config = given.with_defaults(defaults);
  refuse_other_functions(config);

  HfModel model{.family = family->name,
                .sizes = read_named_keys(config, defaults, *family),
                .context_length = config.get<int64_t>("max_position_embeddings", 0),
                .warnings = warnings_for(config, origin),
                .quantization = read_quantization(config)};
  model.is_multimodal = inner.has_value();
  ModelSizes& sizes = model.sizes;
  for (const auto& [name, value] : hf_class->implied) sizes.set(name, value);
  if (defaults.contains("sliding_window")) {
    read_windows(config, defaults, sizes);
  } else {
    config.expect("use_sliding_window", false);
  }
  read_hf_feed_forward(config, defaults, sizes);
  if (hf_expert_count(defaults) != nullptr) read_experts(given, config, defaults, sizes);
  model.prediction_layers = std::max(config.get_or_zero<int64_t>("num_nextn_predict_layers"),
                                     config.get_or_zero<int64_t>("num_mtp_layers"));
  read_hf_rope(given, defaults, model.context_length, sizes);
  if (hf_class->read) hf_class->read(config, model);
  sizes.settle_rope();
  for (const int64_t id : ids_in(config.raw("eos_token_id"))) {
    if (!model.eos_id && id < sizes.vocab_size) model.eos_id = id;
  }
  return model;
}

HfQuantization read_hf_quantization(const io::Path& file) {
  const HfFields outer(io::parse_json_or_null(read_hf_config_text(file)), file.string());
  return read_quantization(outer.has("quantization_config") ? outer : outer.child("text_config"));
}

std::vector<int64_t> hf_eos_ids(std::string_view text) {
  const Json config = io::parse_json_or_null(text);
  if (!config.is_object()) return {};
  const Json ids = config.value("eos_token_id", Json());
  const Json inner = config.value("text_config", Json());
  return ids_in(ids.is_null() && inner.is_object() ? inner.value("eos_token_id", Json()) : ids);
}

}  // namespace meshtrain::models
