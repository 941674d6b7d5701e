#include "models/hf_rope.h"

#include <algorithm>

#include "models/decoder.h"

namespace meshtrain::models {
namespace {

using io::Json;

constexpr const char* kOriginalContext = "original_max_position_embeddings";
constexpr const char* kRotatedShare = "partial_rotary_factor";
constexpr const char* kLocalBase = "rope_local_base_freq";

void read_yarn(const HfFields& rope, ModelSizes& sizes) {
  sizes.rope_slow_turns = rope.get_or_zero<double>("beta_slow");
  sizes.rope_fast_turns = rope.get_or_zero<double>("beta_fast");
  sizes.rope_smooth_ramp = !rope.get<bool>("truncate", true);
  const auto numerator = rope.get_or_zero<double>("mscale");
  const auto denominator = rope.get_or_zero<double>("mscale_all_dim");
  if (numerator != 0 && denominator != 0) {
    sizes.rope_attention_factor = common::yarn_attention_factor(sizes.rope_scaling, numerator) /
                                  common::yarn_attention_factor(sizes.rope_scaling, denominator);
  }
  sizes.rope_attention_factor = rope.get<double>("attention_factor", sizes.rope_attention_factor);
}

std::vector<double> read_factors(const HfFields& rope, const char* key, int64_t pairs) {
  const Json list = rope.raw(key);
  const auto is_factor = [](const Json& item) { return item.is_number() && item > 0; };
  if (!list.is_array() || std::ssize(list) != pairs || !std::ranges::all_of(list, is_factor))
    rope.refuse(key, concat("a list of ", counted(pairs, "positive number")));
  return list.get<std::vector<double>>();
}

/// Reads the type of scaling and its details from `rope`, which lies in `config`.
void read_scaling(const HfFields& rope, const HfFields& config, const Json& defaults,
                  int64_t context_length, ModelSizes& sizes) {
  const char* key = rope.has("rope_type") ? "rope_type" : "type";
  auto type = rope.get<std::string>(key, "default");
  if (type == "default") return;
  // Only Phi-3 has this key beside the others, and its first files had these names for LongRoPE.
  if (defaults.contains(kOriginalContext) && (type == "su" || type == "yarn")) type = "longrope";
  if (type != "llama3" && type != "linear" && type != "yarn" && type != "longrope")
    rope.refuse(key, R"("default", "linear", "llama3", "yarn" or "longrope")");
  sizes.rope_type = type;
  sizes.rope_original_context =
      config.get<int64_t>(kOriginalContext, rope.get<int64_t>(kOriginalContext, context_length));
  const bool may_imply_factor = type == "yarn" || type == "longrope";
  sizes.rope_scaling =
      may_imply_factor && !rope.has("factor") && context_length > 0
          ? static_cast<double>(context_length) / static_cast<double>(sizes.rope_original_context)
          : rope.get<double>("factor");
  if (type == "yarn") {
    read_yarn(rope, sizes);
  } else if (type == "longrope") {
    rope.expect("short_mscale", nullptr);
    rope.expect("long_mscale", nullptr);
    sizes.rope_short_factors = read_factors(rope, "short_factor", sizes.rotated_dim() / 2);
    sizes.rope_long_factors = read_factors(rope, "long_factor", sizes.rotated_dim() / 2);
    sizes.rope_attention_factor = rope.get<double>("attention_factor", 0);
  } else {
    sizes.rope_slow_turns = rope.get<double>("low_freq_factor", 0);
    sizes.rope_fast_turns = rope.get<double>("high_freq_factor", 0);
  }
}

/// A `rope_scaling` that was added to a file of version 5 leaves the base where it was.
void read_one_rope(const HfFields& given, const Json& defaults, int64_t context_length,
                   ModelSizes& sizes) {
  // Unlike any other null, that of `rope_parameters` stands for the class's default.
  const HfFields config = given.without_null("rope_parameters").with_defaults(defaults);
  const HfFields rope = config.rope();
  const HfFields parameters = config.child("rope_parameters");
  for (const char* spelling : {"rope_scaling", "rope_parameters"}) {
    if (config.raw(spelling).contains("full_attention") ||
        config.raw(spelling).contains("sliding_attention")) {
      config.refuse(spelling, "one RoPE for all layers");
    }
  }
  sizes.rope_theta = 10000;
  for (const HfFields* place : {&config, &parameters, &given, &rope}) {  // The last one counts.
    sizes.rope_theta = place->get<double>("rope_theta", sizes.rope_theta);
    if (!defaults.contains(kRotatedShare)) place->expect(kRotatedShare, 1);
    sizes.rope_fraction = place->get<double>(kRotatedShare, sizes.rope_fraction);
    if (sizes.rope_fraction > 1) place->refuse(kRotatedShare, "at most 1");
  }
  read_scaling(rope, config, defaults, context_length, sizes);
}

/// The keys of version 4 describe the full layers, and fill in what `rope_parameters` leaves out.
void read_rope_per_layer_type(const HfFields& given, const Json& defaults, int64_t context_length,
                              ModelSizes& sizes) {
  const HfFields parameters = given.child("rope_parameters");
  if (parameters.has("rope_type") || parameters.has("type") || parameters.has("rope_theta"))
    given.refuse("rope_parameters",
                 R"(one RoPE for "full_attention", and one for "sliding_attention")");
  const HfFields full =
      given.child("rope_scaling").with_defaults(parameters.child("full_attention").object());
  const HfFields sliding = parameters.child("sliding_attention");
  for (const HfFields* place : {&given, &full, &sliding}) place->expect(kRotatedShare, 1);
  // Here `transformers` does not see this key, although the file asks for it.
  for (const HfFields* place : {&full, &sliding}) place->expect("truncate", true);
  const auto default_base = [&](const char* type) {
    return defaults["rope_parameters"][type]["rope_theta"].get<double>();
  };
  sizes.rope_theta = full.get<double>(
      "rope_theta", given.get<double>("rope_theta", default_base("full_attention")));
  const bool has_local_base = defaults.contains(kLocalBase);
  const double local = default_base("sliding_attention");
  sizes.window_rope_theta = sliding.get<double>(
      "rope_theta", has_local_base ? given.get<double>(kLocalBase, local) : local);

  ModelSizes windowed = sizes;
  read_scaling(full, full, defaults, context_length, sizes);
  read_scaling(sliding, sliding, defaults, context_length, windowed);
  sizes.settle_rope();
  windowed.settle_rope();
  sizes.window_rope_scaling = windowed.window_rope_scaling = windowed.rope_scaling;
  windowed.rope_theta = sizes.window_rope_theta;
  if (sizes.with_window_rope() != windowed ||
      (sizes.rope_type.empty() && windowed.rope_scaling != 1)) {
    parameters.refuse("sliding_attention",
                      R"(no scaling, or that of "full_attention" with any factor)");
  }
  if (!has_local_base && sizes.window_rope_theta == sizes.rope_theta) sizes.window_rope_theta = 0;
}

Json rope_scaling_of(const ModelSizes& sizes) {
  if (sizes.rope_type.empty()) return {{"rope_type", "default"}};
  Json rope{{"rope_type", sizes.rope_type}, {"factor", sizes.rope_scaling}};
  if (sizes.rope_type == "linear") return rope;
  rope[kOriginalContext] = sizes.rope_original_context;
  if (sizes.rope_attention_factor != 0) rope["attention_factor"] = sizes.rope_attention_factor;
  if (sizes.rope_type == "longrope") {
    rope["short_factor"] = sizes.rope_short_factors;
    rope["long_factor"] = sizes.rope_long_factors;
    return rope;
  }
  const bool is_yarn = sizes.rope_type == "yarn";
  rope[is_yarn ? "beta_slow" : "low_freq_factor"] = sizes.rope_slow_turns;
  rope[is_yarn ? "beta_fast" : "high_freq_factor"] = sizes.rope_fast_turns;
  if (sizes.rope_smooth_ramp) rope["truncate"] = false;
  return rope;
}

Json rope_parameters_of(const ModelSizes& sizes) {
  Json parameters = rope_scaling_of(sizes);
  parameters["rope_theta"] = sizes.rope_theta;
  return parameters;
}

}  // namespace

bool has_rope_per_layer_type(const Json& defaults) {
  return defaults.value("rope_parameters", Json()).contains("sliding_attention");
}

void read_hf_rope(const HfFields& given, const Json& defaults, int64_t context_length,
                  ModelSizes& sizes) {
  const auto read = has_rope_per_layer_type(defaults) ? read_rope_per_layer_type : read_one_rope;
  read(given, defaults, context_length, sizes);
}

void refuse_two_rope_bases(const HfFields& given, const std::string& origin) {
  const Json inner = given.rope().raw("rope_theta");
  if (inner.is_null() || !given.has("rope_theta") || inner == given.raw("rope_theta")) return;
  throw InputError(origin, ": \"rope_theta\" is ", given.raw("rope_theta").dump(), ", but ",
                   inner.dump(), " in \"", given.rope_spelling(),
                   "\". Remove the one that is not the model's");
}

void write_hf_rope(const ModelSizes& sizes, const Json& defaults, Json& config) {
  config["rope_theta"] = sizes.rope_theta;
  if (!sizes.rope_type.empty()) config["rope_scaling"] = rope_scaling_of(sizes);
  if (defaults.contains(kOriginalContext) && sizes.rope_original_context > 0)
    config[kOriginalContext] = sizes.rope_original_context;
  if (!has_rope_per_layer_type(defaults)) return;
  const ModelSizes windowed = sizes.with_window_rope();
  config["rope_parameters"] = {{"full_attention", rope_parameters_of(sizes)},
                               {"sliding_attention", rope_parameters_of(windowed)}};
  if (defaults.contains(kLocalBase)) config[kLocalBase] = windowed.rope_theta;
}

}  // namespace meshtrain::models
