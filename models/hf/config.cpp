#include "models/hf/config.h"

#include "diagnostics/error.h"
#include "io/json.h"

namespace meshtrain::models {
namespace {

using io::Json;
using nn::RopeScaling;

/// Reads the fields of one object, where null means the same as absent.
class Fields {
 public:
  Fields(Json object, io::Path file) : object_(std::move(object)), file_(std::move(file)) {
    if (!object_.is_object()) throw InputError(file_.string(), " does not hold a JSON object");
  }

  [[nodiscard]] bool has(const char* key) const { return !object_.value(key, Json()).is_null(); }
  [[nodiscard]] Fields child(const char* key) const {
    return {has(key) ? object_[key] : Json::object(), file_};
  }

  template <class T>
  [[nodiscard]] T get(const char* key, std::optional<T> fallback = std::nullopt) const {
    if (!has(key)) {
      if (fallback) return *fallback;
      throw InputError(file_.string(), " has no \"", key, "\"");
    }
    const Json& value = object_[key];
    if constexpr (std::is_same_v<T, bool>) {
      if (!value.is_boolean()) refuse(key, "true or false");
    } else if constexpr (std::is_same_v<T, std::string>) {
      if (!value.is_string()) refuse(key, "a string");
    } else if (!value.is_number() || value <= 0 || value > 1e15) {
      refuse(key, "a positive number");
    } else if (std::is_integral_v<T> && value != value.get<int64_t>()) {
      refuse(key, "a whole number");
    }
    return value.get<T>();
  }

  void expect(const char* key, const Json& supported) const {
    if (has(key) && object_[key] != supported) refuse(key, supported.dump());
  }

  [[noreturn]] void refuse(const char* key, const std::string& supported) const {
    throw InputError(file_.string(), ": \"", key, "\" is ", object_.value(key, Json()).dump(),
                     "; meshtrain needs ", supported);
  }

 private:
  Json object_;
  io::Path file_;
};

double read_rope_scaling(const Fields& rope) {
  const char* key = rope.has("rope_type") ? "rope_type" : "type";
  const auto type = rope.get<std::string>(key, "default");
  if (type == "default") return 1;
  if (type != "llama3") rope.refuse(key, R"("default" or "llama3")");
  rope.expect("low_freq_factor", RopeScaling::kLowFrequencyFactor);
  rope.expect("high_freq_factor", RopeScaling::kHighFrequencyFactor);
  rope.expect("original_max_position_embeddings", RopeScaling::kOriginalContext);
  return rope.get<double>("factor");
}

const Family& read_family(const Fields& config, const std::vector<Family>& known) {
  std::vector<std::string> types;
  for (const Family& family : known) {
    if (family.hf_model_type.empty()) continue;
    if (family.hf_model_type == config.get<std::string>("model_type")) return family;
    types.push_back(family.hf_model_type);
  }
  config.refuse("model_type", join(types, " or "));
}

}  // namespace

HfModel read_hf_config(const io::Path& file, const std::vector<Family>& known) {
  const Json parsed = io::parse_json_or_null(io::read_file(file));
  const Fields config(parsed, file);
  const Family& family = read_family(config, known);
  HfModel model{.family = family.name};
  config.expect("hidden_act", "silu");
  config.expect("attention_bias", false);
  config.expect("mlp_bias", false);
  config.expect("use_sliding_window", false);
  config.expect("quantization_config", nullptr);
  const Fields rope = config.child(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  config.expect("partial_rotary_factor", 1);
  rope.expect("partial_rotary_factor", 1);

  ModelSizes& sizes = model.sizes;
  sizes.dim = config.get<int64_t>("hidden_size");
  sizes.n_layers = config.get<int64_t>("num_hidden_layers");
  sizes.n_heads = config.get<int64_t>("num_attention_heads");
  sizes.n_kv_heads = config.get<int64_t>("num_key_value_heads", sizes.n_heads);
  const int64_t usual_head_dim = family.hf_default_head_dim;
  sizes.head_dim = config.get<int64_t>(
      "head_dim", usual_head_dim > 0 ? usual_head_dim : sizes.dim / sizes.n_heads);
  sizes.ffn_hidden_dim = config.get<int64_t>("intermediate_size");
  sizes.vocab_size = config.get<int64_t>("vocab_size");
  sizes.rope_theta = config.child("rope_parameters")
                         .get<double>("rope_theta", config.get<double>("rope_theta", 10000));
  sizes.rope_scaling = read_rope_scaling(rope);
  sizes.norm_eps = config.get<double>("rms_norm_eps", 1e-6);
  sizes.tie_embeddings = config.get<bool>("tie_word_embeddings", false);
  const Json ends = parsed.value("eos_token_id", Json());
  const Json end = ends.is_array() && !ends.empty() ? ends.front() : ends;
  if (end.is_number_unsigned() && end < sizes.vocab_size) model.eos_id = end.get<int64_t>();
  return model;
}

std::string format_hf_config(const Family& family, const ModelSizes& sizes,
                             const HfExtras& extras) {
  const bool scaled = sizes.rope_scaling != 1;
  const auto id_or_null = [](const std::optional<int64_t>& id) { return id ? Json(*id) : Json(); };
  const auto stretched_context =
      static_cast<int64_t>(RopeScaling::kOriginalContext * sizes.rope_scaling);
  // The older spellings of RoPE and the dtype, which every version of transformers reads.
  Json config{
      {"architectures", {family.hf_architecture}},
      {"model_type", family.hf_model_type},
      {"hidden_size", sizes.dim},
      {"num_hidden_layers", sizes.n_layers},
      {"num_attention_heads", sizes.n_heads},
      {"num_key_value_heads", sizes.n_kv_heads},
      {"head_dim", sizes.head_dim},
      {"intermediate_size", sizes.ffn_hidden_dim},
      {"vocab_size", sizes.vocab_size},
      {"hidden_act", "silu"},
      {"attention_bias", false},
      {"rms_norm_eps", sizes.norm_eps},
      {"tie_word_embeddings", sizes.tie_embeddings},
      {"max_position_embeddings", std::max(extras.context_length, scaled ? stretched_context : 0)},
      {"rope_theta", sizes.rope_theta},
      {"bos_token_id", id_or_null(extras.bos_id)},
      {"eos_token_id", id_or_null(extras.eos_id)},
      {"torch_dtype", extras.dtype},
  };
  if (scaled) {
    config["rope_scaling"] = {{"rope_type", "llama3"},
                              {"factor", sizes.rope_scaling},
                              {"low_freq_factor", RopeScaling::kLowFrequencyFactor},
                              {"high_freq_factor", RopeScaling::kHighFrequencyFactor},
                              {"original_max_position_embeddings", RopeScaling::kOriginalContext}};
  }
  return config.dump(2) + "\n";
}

}  // namespace meshtrain::models
