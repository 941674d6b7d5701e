#include "models/sizes.h"

#include <algorithm>
#include <cmath>

#include "diagnostics/error.h"
#include "nn/rope.h"

namespace meshtrain::models {
namespace {

/// Makes keys hold their values themselves, so that they may outlive the fields they were bound to.
io::Keys unbound(io::Keys keys) {
  for (io::Key& key : keys) {
    key.value = key.get();
    key.read = nullptr;
    key.write = nullptr;
  }
  return keys;
}

void set_shared(ModelSizes& sizes, const io::Key& key) {
  io::Keys::of(sizes).find(key.name)->write(key.value, key.name);
}

}  // namespace

io::Key shape(io::Key rule, std::string hf_name) {
  rule.sets_shape = true;
  return setting(std::move(rule), std::move(hf_name));
}

io::Key setting(io::Key rule, std::string hf_name) {
  rule.hf_name = std::move(hf_name);
  return rule;
}

io::Key fraction() {
  return {.lowest = io::positive().lowest, .highest = 1, .rule = "above 0 and at most 1"};
}

void bind_factors(io::Keys& keys, std::string name, std::vector<double>& field, std::string help) {
  io::Key& key = keys.add({.name = std::move(name),
                           .value = io::List(),
                           .help = std::move(help),
                           .rule = "a list of numbers above 0"});
  key.read = [&field] { return io::Value(io::List(field.begin(), field.end())); };
  key.write = [&field, name = key.name](const io::Value& value, const std::string& /*place*/) {
    io::Key of_item = io::positive();
    of_item.value = 1.0;
    field.clear();
    for (const io::Value& item : std::get<io::List>(value)) {
      const std::optional<io::Value> factor = of_item.accept(item);
      if (!factor)
        throw InputError("model.", name, " has ", item.to_toml(), "; it must have numbers above 0");
      field.push_back(std::get<double>(*factor));
    }
  };
}

void check_width(const char* what, int64_t width) {
  if (width > kWidest) throw InputError(what, " is ", width, "; it must be at most ", kWidest);
}

io::Keys size_keys() { return ModelSizes().shared_keys(); }

io::Keys expert_keys() {
  ModelSizes defaults;
  io::Keys keys;
  defaults.declare_experts(keys);
  return unbound(keys);
}

io::Keys option_keys() {
  ModelSizes defaults;
  io::Keys keys;
  defaults.declare_options(keys);
  return unbound(keys);
}

bool family_may_redeclare(const std::string& name) {
  return name == "swiglu_limit" || name == "swiglu_alpha" || option_keys().find(name) != nullptr ||
         expert_keys().find(name) != nullptr;
}

ModelSizes ModelSizes::with_shape(int64_t width, int64_t layers, int64_t heads, int64_t kv_heads,
                                  int64_t ffn) const {
  ModelSizes shaped = *this;
  shaped.dim = width;
  shaped.n_layers = layers;
  shaped.n_heads = heads;
  shaped.n_kv_heads = kv_heads;
  if (head_dim == 0) shaped.head_dim = width / heads;
  shaped.ffn_hidden_dim = ffn;
  return shaped;
}

io::Keys ModelSizes::shared_keys() const {
  ModelSizes copy = *this;
  return unbound(io::Keys::of(copy));
}

io::Keys ModelSizes::keys() const {
  io::Keys all;
  for (io::Key& key : shared_keys()) {
    if (own.find(key.name) == nullptr) all.add(std::move(key));
  }
  for (const io::Key& key : own) all.add(key);
  return all;
}

void ModelSizes::set(const std::string& name, const io::Value& value) {
  const io::Keys shared = io::Keys::of(*this);
  if (io::Key* of_family = own.find(name)) {
    of_family->value = value;
  } else if (const io::Key* key = shared.find(name)) {
    key->write(value, name);
  } else {
    own.add({.name = name, .value = value});
  }
}

ModelSizes ModelSizes::with_window_rope() const {
  ModelSizes sizes = *this;
  if (window_rope_theta > 0) sizes.rope_theta = window_rope_theta;
  if (window_rope_scaling > 0) sizes.rope_scaling = window_rope_scaling;
  if (window_rope_scaling == 1) sizes.rope_type.clear();
  sizes.settle_rope();
  return sizes;
}

ModelSizes ModelSizes::spelled_out() const {
  ModelSizes sizes = *this;
  sizes.window_pattern.clear();
  sizes.rope_pattern.clear();
  for (int64_t layer = 0; layer < std::min(n_layers, kMostLayers); ++layer) {
    sizes.window_pattern += window_of(layer) > 0 ? 'S' : 'F';
    sizes.rope_pattern += has_rope(layer) ? 'R' : 'N';
  }
  const bool has_windows = sizes.window_pattern.find('S') != std::string::npos;
  const ModelSizes windowed = with_window_rope();
  if (!has_windows) sizes.sliding_window = 0;
  sizes.window_rope_theta =
      has_windows && windowed.rope_theta != rope_theta ? window_rope_theta : 0;
  sizes.window_rope_scaling =
      has_windows && windowed.rope_scaling != rope_scaling ? window_rope_scaling : 0;
  // A scale that went through a config.json may differ in its last bits.
  sizes.embedding_scale = static_cast<float>(embedding_scale);
  sizes.attention_scale = static_cast<float>(attention_scale);
  if (sizes.attention_scale == static_cast<float>(1 / std::sqrt(static_cast<double>(head_dim))))
    sizes.attention_scale = 0;
  return sizes;
}

void ModelSizes::inherit_options(const ModelSizes& defaults) {
  const io::Keys ours = shared_keys();
  const io::Keys theirs = defaults.shared_keys();
  for (const io::Key& plain : option_keys()) {
    const io::Key& inherited = *theirs.find(plain.name);
    if (inherited.value != plain.value && ours.find(plain.name)->value == plain.value)
      set_shared(*this, inherited);
  }
}

void ModelSizes::settle_rope() {
  using nn::RopeScaling;
  if (rope_scaling == 0) rope_scaling = 1;
  const bool is_yarn = rope_type == "yarn";
  if (rope_type == "longrope") {
    rope_slow_turns = rope_fast_turns = 0;
    rope_smooth_ramp = false;
    return;
  }
  rope_short_factors.clear();
  rope_long_factors.clear();
  if (rope_scaling == 1 && (!is_yarn || rope_attention_factor == 0)) {
    rope_type.clear();
  } else if (rope_type.empty()) {
    rope_type = "llama3";
  }
  if (rope_type != "yarn") {
    rope_attention_factor = 0;
    rope_smooth_ramp = false;
  }
  if (rope_type.empty() || rope_type == "linear") {
    rope_original_context = 0;
    rope_slow_turns = rope_fast_turns = 0;
    return;
  }
  constexpr double kYarnFastTurns = 32;
  if (rope_slow_turns == 0) rope_slow_turns = RopeScaling::kLowFrequencyFactor;
  if (rope_fast_turns == 0) {
    rope_fast_turns = is_yarn ? kYarnFastTurns : RopeScaling::kHighFrequencyFactor;
  }
  if (!is_yarn && rope_original_context == 0) rope_original_context = RopeScaling::kOriginalContext;
}

void ModelSizes::settle_activation() {
  constexpr double kLimit = 7;
  constexpr double kAlpha = 1.702;
  if (activation != "clamped_swiglu") {
    swiglu_limit = swiglu_alpha = 0;
    return;
  }
  if (swiglu_limit == 0) swiglu_limit = kLimit;
  if (swiglu_alpha == 0) swiglu_alpha = kAlpha;
}

int64_t ModelSizes::sparse_layers() const {
  int64_t count = 0;
  for (int64_t layer = 0; layer < n_layers; ++layer) count += is_sparse(layer) ? 1 : 0;
  return count;
}

void ModelSizes::settle_experts() {
  if (num_experts == 0) {
    for (const io::Key& key : expert_keys()) set_shared(*this, key);
    return;
  }
  if (top_k == 0) top_k = std::min<int64_t>(2, num_experts);
  if (moe_inter_dim == 0) moe_inter_dim = ffn_hidden_dim;
  if (shared_inter_dim == 0) shared_inter_dim = num_shared_experts * moe_inter_dim;
  if (score_func.empty()) score_func = "softmax";
  if (route_scale == 0) route_scale = 1;
  if (num_expert_groups == 0) num_expert_groups = 1;
  if (num_limited_groups == 0) num_limited_groups = num_expert_groups;
  n_dense_layers = std::min(n_dense_layers, n_layers);
  if (moe_pattern.empty()) return;
  // A pattern stays only if dense layers at the start cannot say the same.
  std::string layers;
  for (int64_t layer = 0; layer < n_layers; ++layer) layers += is_sparse(layer) ? 'M' : 'D';
  const bool dense_come_first = std::ranges::is_sorted(layers);
  n_dense_layers = dense_come_first ? std::ranges::count(layers, 'D') : 0;
  moe_pattern = dense_come_first ? "" : layers;
}

}  // namespace meshtrain::models
