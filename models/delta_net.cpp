#include "models/delta_net.h"

#include <algorithm>

#include "models/decoder.h"
#include "models/hf_config.h"
#include "models/hf_fields.h"
#include "nn/delta_core.h"
#include "parallel/tensor/styles.h"

namespace meshtrain::models::common {
namespace {

constexpr const char* kLinearPattern = "linear_pattern";
constexpr const char* kKeyHeads = "linear_num_key_heads";
constexpr const char* kValueHeads = "linear_num_value_heads";
constexpr const char* kKeyDim = "linear_key_head_dim";
constexpr const char* kValueDim = "linear_value_head_dim";
constexpr const char* kTaps = "linear_conv_kernel_dim";

// Keys

io::Keys delta_net_keys() {
  const auto number = [](const char* name, io::Key rule, int64_t value, const char* help) {
    io::Key key = shape(std::move(rule), /*hf_name=*/name);
    key.name = name;
    key.value = value;
    key.help = concat("Gated DeltaNet: ", help);
    return key;
  };
  const io::Key width = io::between(0, kWidest);
  return {
      {.name = kLinearPattern,
       .value = "LLLF",
       .help = "L for a layer with a Gated DeltaNet and F for one with attention, repeated over "
               "the layers",
       .sets_shape = true},
      number(kKeyHeads, width, 0, "the heads of queries and keys; 0 is n_heads"),
      number(kValueHeads, width, 0, "the heads of values, a multiple of those; 0 is as many"),
      number(kKeyDim, width, 0, "the width of a query or a key; 0 is head_dim"),
      number(kValueDim, width, 0, "the width of a value; 0 is that of a key"),
      number(kTaps, io::between(1, 64), 4, "the tokens that its convolution sees")};
}

/// Returns an L or an F for each layer.
std::string kinds_of_layers(const ModelSizes& sizes) {
  const std::string pattern = sizes.own.text(kLinearPattern);
  std::string kinds;
  for (int64_t layer = 0; layer < std::min(sizes.n_layers, kMostLayers); ++layer)
    kinds += pattern[layer % pattern.size()];
  return kinds;
}

/// Sets the shortest pattern that gives these layers, so that equal models have equal keys.
void set_kinds_of_layers(ModelSizes& sizes, std::string_view kinds) {
  size_t period = 1;
  while (period < kinds.size() && !kinds.starts_with(kinds.substr(period))) ++period;
  sizes.set(kLinearPattern, std::string(kinds.substr(0, period)));
}

void derive_hybrid_sizes(ModelSizes& sizes, const ModelSizes& base, const io::Values& given) {
  derive_heads(sizes, base, given);
  const std::string pattern = sizes.own.text(kLinearPattern);
  if (pattern.empty() || pattern.find_first_not_of("LF") != std::string::npos) {
    throw InputError("model.linear_pattern is \"", pattern,
                     "\"; it must have only L, for a Gated DeltaNet, and F, for attention");
  }
  set_kinds_of_layers(sizes, kinds_of_layers(sizes));
  nn::DeltaHeads heads = delta_heads_of(sizes);
  if (heads.key == 0) heads.key = sizes.n_heads;
  if (heads.value == 0) heads.value = heads.key;
  if (heads.key_dim == 0) heads.key_dim = sizes.head_dim;
  if (heads.value_dim == 0) heads.value_dim = heads.key_dim;
  if (heads.value % heads.key != 0) {
    throw InputError("model.linear_num_key_heads is ", heads.key,
                     "; it must divide model.linear_num_value_heads = ", heads.value);
  }
  check_width("model.linear_num_key_heads * linear_key_head_dim", heads.key_width());
  check_width("model.linear_num_value_heads * linear_value_head_dim", heads.value_width());
  set_delta_heads(sizes, heads);
}

// The layer

/// The projections around a DeltaCore. The six of the input share one GEMM.
class DeltaNet final : public SelfAttention {
 public:
  DeltaNet(nn::Module& parent, const BlockSettings& settings)
      : DeltaNet(parent, settings, settings.sizes.dim, delta_heads_of(settings.sizes)) {}

  at::Tensor forward(nn::Tape& tape, const at::Tensor& x) override {
    const nn::Tensors projected =
        nn::Linear::forward_together(tape, x, {&wq_, &wk_, &wv_, &wz_, &wb_, &wa_});
    return wo_.forward(tape, core_.forward(tape, projected));
  }
  [[nodiscard]] int64_t flops_per_token(int64_t /*seq_len*/) const override {
    return core_.flops_per_token();
  }
  [[nodiscard]] nn::Support support() const override { return nn::Support::all(); }

 private:
  DeltaNet(nn::Module& parent, const BlockSettings& settings, int64_t dim,
           const nn::DeltaHeads& heads)
      : SelfAttention(parent, "delta_net"),
        wq_(*this, "wq", dim, heads.key_width(), block_init()),
        wk_(*this, "wk", dim, heads.key_width(), block_init()),
        wv_(*this, "wv", dim, heads.value_width(), block_init()),
        wz_(*this, "wz", dim, heads.value_width(), block_init()),
        wb_(*this, "wb", dim, heads.value, block_init()),
        wa_(*this, "wa", dim, heads.value, block_init()),
        wo_(*this, "wo", heads.value_width(), dim, settings.output_init),
        core_(*this, "core", heads, settings.sizes.own.integer(kTaps), settings.sizes.norm_eps) {}

  nn::Linear wq_;
  nn::Linear wk_;
  nn::Linear wv_;
  nn::Linear wz_;
  nn::Linear wb_;
  nn::Linear wa_;
  nn::Linear wo_;
  nn::DeltaCore core_;
};

std::unique_ptr<nn::Model> build_hybrid(const ModelSizes& sizes, nn::AttentionBackend backend) {
  const std::string kinds = kinds_of_layers(sizes);
  const auto make = [&](nn::Module& block,
                        const BlockSettings& settings) -> std::unique_ptr<SelfAttention> {
    if (kinds.at(settings.layer) == 'L') return std::make_unique<DeltaNet>(block, settings);
    return std::make_unique<Attention>(block, settings);
  };
  return build_decoder(make, sizes, backend);
}

/// A rank takes whole heads of keys, each with the value heads that share it.
parallel::Plan hybrid_plan(const ModelSizes& sizes) {
  const bool has_attention = kinds_of_layers(sizes).find('F') != std::string::npos;
  parallel::Plan plan =
      decoder_plan(sizes, has_attention ? attention_plan(sizes) : parallel::Plan());
  if (!has_delta_net(sizes)) return plan;
  const int64_t heads = delta_heads_of(sizes).key;
  plan.emplace_back("layers.*.delta_net.w[qkvzba]", parallel::colwise_by_heads(heads));
  plan.emplace_back("layers.*.delta_net.core", parallel::split_delta_heads());
  plan.emplace_back("layers.*.delta_net.wo", parallel::rowwise_by_heads(heads));
  return plan;
}

}  // namespace

Family with_delta_net(Family family) {
  family.build = build_hybrid;
  family.plan = hybrid_plan;
  family.derive_sizes = derive_hybrid_sizes;
  family.keys = delta_net_keys();
  family.hf_names.insert(family.hf_names.end(),
                         {{"delta_net.core.conv.weight", "linear_attn.conv1d.weight"},
                          {"delta_net.core.norm.weight", "linear_attn.norm.weight"},
                          {"delta_net.core.a_log", "linear_attn.A_log"},
                          {"delta_net.core.dt_bias", "linear_attn.dt_bias"},
                          {"delta_net.wo.weight", "linear_attn.out_proj.weight"}});
  return family;
}

bool has_delta_net(const ModelSizes& sizes) {
  // A family of another program may have a key of the same name.
  const io::Key* key = sizes.own.find(kLinearPattern);
  const auto* pattern = key == nullptr ? nullptr : key->value.get_if<std::string>();
  return pattern != nullptr && pattern->find('L') != std::string::npos;
}

nn::DeltaHeads delta_heads_of(const ModelSizes& sizes) {
  return {.key = sizes.own.integer(kKeyHeads),
          .value = sizes.own.integer(kValueHeads),
          .key_dim = sizes.own.integer(kKeyDim),
          .value_dim = sizes.own.integer(kValueDim)};
}

void set_delta_heads(ModelSizes& sizes, const nn::DeltaHeads& heads) {
  sizes.set(kKeyHeads, heads.key);
  sizes.set(kValueHeads, heads.value);
  sizes.set(kKeyDim, heads.key_dim);
  sizes.set(kValueDim, heads.value_dim);
}

void read_hybrid_config(const HfFields& config, HfModel& model) {
  // The convolution takes this activation too, and ours has only SiLU.
  if (model.sizes.activation != "swiglu") config.refuse("hidden_act", R"("silu")");
  const int64_t layers = std::min(model.sizes.n_layers, kMostLayers);
  std::string kinds;
  if (config.has("layer_types")) {
    const io::Json types = config.raw("layer_types");
    for (const io::Json& type : types) {
      if (type != "linear_attention" && type != "full_attention") break;
      kinds += type == "linear_attention" ? 'L' : 'F';
    }
    if (kinds.size() != types.size() || std::ssize(kinds) != model.sizes.n_layers)
      config.refuse("layer_types", R"("linear_attention" or "full_attention" for each layer)");
    kinds.resize(layers);
  } else {
    const auto period = config.get<int64_t>("full_attention_interval", 4);
    for (int64_t layer = 1; layer <= layers; ++layer) kinds += layer % period == 0 ? 'F' : 'L';
  }
  set_kinds_of_layers(model.sizes, kinds);
  // Only a multimodal folder's export keeps the layers for multi-token prediction.
  if (config.has("mtp_num_hidden_layers") && !model.is_multimodal)
    model.changes_on_export["mtp_num_hidden_layers"] = int64_t{0};
}

void write_hybrid_config(const ModelSizes& sizes, io::Json& config) {
  if (sizes.activation != "swiglu") {
    throw InputError("model.activation is \"", sizes.activation, "\", which `transformers` would ",
                     "also apply to the convolution, so the model cannot be exported");
  }
  config["layer_types"] = io::Json::array();
  for (const char kind : kinds_of_layers(sizes))
    config["layer_types"].push_back(kind == 'L' ? "linear_attention" : "full_attention");
}

}  // namespace meshtrain::models::common
