// DeepSeek-V3 (DeepSeek-AI 2024): the common decoder with experts and multi-head latent attention.

#include <ATen/ops/arange.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "models/decoder.h"
#include "models/families.h"
#include "models/hf_config.h"
#include "models/hf_fields.h"
#include "nn/rms_norm.h"
#include "nn/token_exchange.h"
#include "parallel/tensor/styles.h"

namespace meshtrain::models::deepseek_v3 {
namespace {

using common::block_init;

// Keys and flavors

io::Keys latent_keys() {
  const auto width = [](const char* name, int64_t value, int64_t lowest, const char* help) {
    io::Key key = shape(io::between(lowest, kWidest), /*hf_name=*/name);
    key.name = name;
    key.value = value;
    key.help = help;
    return key;
  };
  return {width("q_lora_rank", 0, 0,
                "Latent attention: the width that queries pass through; 0 is none"),
          width("kv_lora_rank", 512, 1,
                "Latent attention: the width that keys and values pass through"),
          width("qk_nope_head_dim", 128, 0,
                "Latent attention: the part of a query or key that RoPE leaves"),
          width("qk_rope_head_dim", 64, 2, "Latent attention: the part that RoPE rotates"),
          width("v_head_dim", 128, 1, "Latent attention: the width of a value"),
          {.name = "rope_mscale",
           .value = 0.0,
           .help = "Latent attention: its logits grow by (1 + 0.1 rope_mscale ln(rope_scaling))^2, "
                   "in place of rope_attention_factor (mscale_all_dim); by default 1 with yarn",
           .lowest = 0}};
}

/// The values of the keys that set the shapes of latent attention.
struct LatentWidths {
  explicit LatentWidths(const ModelSizes& sizes)
      : query_rank(sizes.own.integer("q_lora_rank")),
        rank(sizes.own.integer("kv_lora_rank")),
        unrotated(sizes.own.integer("qk_nope_head_dim")),
        rotated(sizes.own.integer("qk_rope_head_dim")),
        value(sizes.own.integer("v_head_dim")) {}

  [[nodiscard]] int64_t query() const { return unrotated + rotated; }
  /// Returns the width that the kernels see for every head. It is even, since RoPE takes pairs.
  [[nodiscard]] int64_t padded() const { return std::max(query(), value + (value % 2)); }

  int64_t query_rank;
  int64_t rank;
  int64_t unrotated;
  int64_t rotated;
  int64_t value;
};

/// Sets the key `rope_mscale`, which is 0 in a model whose RoPE is not scaled.
void set_mscale(ModelSizes& sizes, double mscale) {
  ModelSizes settled = sizes;
  settled.settle_rope();
  sizes.set("rope_mscale", settled.rope_type.empty() ? 0.0 : mscale);
}

void derive_sizes(ModelSizes& sizes, const ModelSizes& base, const io::Values& given) {
  const LatentWidths widths(sizes);
  if (widths.unrotated % 2 != 0 || widths.rotated % 2 != 0) {
    throw InputError("model.qk_nope_head_dim is ", widths.unrotated,
                     " and model.qk_rope_head_dim is ", widths.rotated,
                     "; RoPE needs both to be even");
  }
  if (given.contains("head_dim") && sizes.head_dim != widths.query()) {
    throw InputError("model.head_dim is ", sizes.head_dim, ", but with latent attention it is ",
                     "qk_nope_head_dim + qk_rope_head_dim = ", widths.query(),
                     ". Set those instead");
  }
  if (given.contains("n_kv_heads") && sizes.n_kv_heads != sizes.n_heads) {
    throw InputError("model.n_kv_heads is ", sizes.n_kv_heads,
                     ", but with latent attention each head has its own keys. Unset it");
  }
  for (const auto& [key, is_set] : {std::pair("qk_norm", sizes.qk_norm != "none"),
                                    std::pair("attention_gate", sizes.attention_gate),
                                    std::pair("rope_fraction", sizes.rope_fraction != 1)}) {
    if (is_set) throw InputError("model.", key, " is set, which latent attention lacks. Unset it");
  }
  sizes.head_dim = widths.query();
  sizes.n_kv_heads = sizes.n_heads;
  check_width("model.n_heads * v_head_dim",
              std::min(sizes.n_heads, int64_t{1} << 30) * widths.value);
  const double mscale = sizes.own.real("rope_mscale");
  const bool is_given = given.contains("rope_mscale");
  if (is_given && mscale > 0 && !given.contains("rope_scaling") && base.rope_type.empty())
    throw InputError("model.rope_mscale is set, which needs model.rope_scaling");
  const bool turns_to_yarn = sizes.rope_type == "yarn" && base.rope_type != "yarn";
  set_mscale(sizes, !is_given && turns_to_yarn ? 1 : mscale);
}

ModelSizes default_sizes() {
  return {.norm_eps = 1e-6,
          .num_experts = 8,
          .num_shared_experts = 1,
          .score_func = "sigmoid",
          .route_norm = true,
          .route_scale = 2.5};
}

/// What differs from flavor to flavor.
struct Row {
  [[nodiscard]] ModelSizes sizes() const {
    ModelSizes all = default_sizes();
    all.vocab_size = vocabulary;
    all.dim = dim;
    all.n_layers = layers;
    all.n_dense_layers = dense_layers;
    all.n_heads = heads;
    all.set("q_lora_rank", query_rank);
    all.ffn_hidden_dim = ffn;
    all.moe_inter_dim = expert_ffn;
    all.num_experts = experts;
    all.num_shared_experts = shared;
    all.top_k = top_k;
    all.num_expert_groups = groups;
    all.num_limited_groups = chosen_groups;
    return all;
  }

  int64_t vocabulary, dim, layers, dense_layers, heads, query_rank, ffn;
  int64_t expert_ffn, experts, shared, top_k, groups, chosen_groups;
};

/// As in torchtitan 0.2.2, only the largest flavor has V3's router.
ModelSizes with_softmax_router(const Row& row, double scale = 1) {
  ModelSizes sizes = row.sizes();
  sizes.score_func = "softmax";
  sizes.route_norm = false;
  sizes.route_scale = scale;
  return sizes;
}

std::vector<Flavor> flavors() {
  const ModelSizes debug = with_softmax_router({2048, 256, 6, 1, 16, 0, 1024, 256, 8, 2, 3, 1, 1});
  const Row small{102400, 2048, 27, 1, 16, 0, 10944, 1408, 64, 2, 6, 1, 1};
  const Row medium{102400, 5120, 60, 1, 128, 1536, 12288, 1536, 160, 2, 6, 8, 3};
  const Row large{129280, 7168, 61, 3, 128, 1536, 18432, 2048, 256, 1, 8, 8, 4};
  return {{"debugmodel", debug},
          {"debugmodel_flex_attn", debug, /*document_mask=*/true},
          {"16B", with_softmax_router(small), /*document_mask=*/true},
          {"236B", with_softmax_router(medium, 16), /*document_mask=*/true},
          {"671B", large.sizes(), /*document_mask=*/true}};
}

// The block and its plan

/// DeepSeek's code and `transformers` both have this epsilon, whatever that of the other norms is.
constexpr double kLatentNormEps = 1e-6;

/// Views [tokens, heads * width] as [tokens, heads, width].
at::Tensor as_heads(const at::Tensor& rows, int64_t width) {
  return rows.unflatten(1, {-1, width});
}

/// Joins the parts of each head at its end, after zeros. The last part may be one for all heads.
at::Tensor joined_heads(const nn::Tensors& parts, int64_t width) {
  if (parts.size() == 1 && parts[0].size(2) == width) return parts[0].contiguous().flatten(1);
  const at::Tensor heads = parts[0].new_empty({parts[0].size(0), parts[0].size(1), width});
  int64_t end = width;
  for (auto part = parts.rbegin(); part != parts.rend(); end -= part++->size(2))
    heads.slice(2, end - part->size(2), end).copy_(*part);
  heads.slice(2, 0, end).zero_();
  return heads.flatten(1);
}

/// Returns the last `count` values of each head.
at::Tensor head_ends(const at::Tensor& rows, int64_t width, int64_t count) {
  return as_heads(rows, width).slice(2, width - count);
}

/// Lays the parts of latent attention out as the queries, keys and values of an AttentionCore. Each
/// head's key gets the rotary part that all heads share. The kernels take heads of one width, so
/// the narrower ones are padded with zeros.
class LatentHeads final : public nn::Module {
 public:
  LatentHeads(nn::Module& parent, const LatentWidths& widths)
      : Module(parent, "heads"), widths_(widths), width_(widths.padded()) {}

  /// `keys_and_values` has each head's unrotated key and then its value.
  nn::Tensors forward(nn::Tape& tape, const at::Tensor& queries, const at::Tensor& keys_and_values,
                      const at::Tensor& shared_key) const {
    const int64_t query = widths_.query();
    const auto backward = [this, query](const nn::Tensors& grads) {
      const nn::Tensors of_keys = head_ends(grads[1], width_, query)
                                      .split_with_sizes({widths_.unrotated, widths_.rotated}, 2);
      return nn::Tensors{head_ends(grads[0], width_, query).contiguous().flatten(1),
                         joined_heads({of_keys[0], head_ends(grads[2], width_, widths_.value)},
                                      widths_.unrotated + widths_.value),
                         tokens_.sum(of_keys[1].sum(1))};
    };
    return tape.apply(
        {this}, {queries, keys_and_values, shared_key}, [&](const nn::Tensors& inputs) {
          const nn::Tensors per_head = as_heads(inputs[1], widths_.unrotated + widths_.value)
                                           .split_with_sizes({widths_.unrotated, widths_.value}, 2);
          return nn::LeafResult{
              .outputs = {joined_heads({as_heads(inputs[0], query)}, width_),
                          joined_heads({per_head[0], tokens_.gather(inputs[2]).unsqueeze(1)},
                                       width_),
                          joined_heads({per_head[1]}, width_)},
              .backward = backward};
        });
  }

  /// Takes the padding off the core's result.
  [[nodiscard]] at::Tensor values_of(const at::Tensor& mixed) const {
    return widths_.value == width_
               ? mixed
               : head_ends(mixed, width_, widths_.value).contiguous().flatten(1);
  }

  [[nodiscard]] int64_t width() const { return width_; }
  /// Under sequence parallelism the shared key comes with only this rank's tokens.
  void set_token_exchange(nn::ExchangeSlot tokens) { tokens_ = std::move(tokens); }

 private:
  LatentWidths widths_;
  int64_t width_;
  nn::ExchangeSlot tokens_;
};

/// Multi-head latent attention (DeepSeek-AI 2024): keys and values, and perhaps queries, come
/// through a narrow normalised projection.
class LatentAttention final : public common::SelfAttention {
 public:
  LatentAttention(nn::Module& parent, const common::BlockSettings& settings,
                  const ModelSizes& sizes, const LatentWidths& widths)
      : SelfAttention(parent),
        latent_widths_{widths.rank, widths.rotated},
        key_and_value_width_(sizes.head_dim + widths.value),
        wq_(*this, widths.query_rank > 0 ? "wq_b" : "wq",
            widths.query_rank > 0 ? widths.query_rank : sizes.dim, sizes.n_heads * sizes.head_dim,
            block_init()),
        wkv_a_(*this, "wkv_a", sizes.dim, widths.rank + widths.rotated, block_init()),
        kv_norm_(*this, "kv_norm", widths.rank, kLatentNormEps, common::gain_of(sizes)),
        wkv_b_(*this, "wkv_b", widths.rank, sizes.n_heads * (widths.unrotated + widths.value),
               block_init()),
        wo_(*this, "wo", sizes.n_heads * widths.value, sizes.dim, settings.output_init),
        heads_(*this, widths),
        core_(*this, "core",
              {.query = sizes.n_heads, .key_value = sizes.n_heads, .dim = heads_.width()},
              settings.rope, settings.backend) {
    core_.set_sliding_window(sizes.window_of(settings.layer));
    if (sizes.attention_sinks) core_.add_sinks();
    if (sizes.attention_bias) add_biases({&wkv_a_, &wo_});
    if (widths.query_rank == 0) return;
    wq_a_.emplace(*this, "wq_a", sizes.dim, widths.query_rank, block_init());
    q_norm_.emplace(*this, "q_norm", widths.query_rank, kLatentNormEps, common::gain_of(sizes));
    if (sizes.attention_bias) add_biases({&*wq_a_});
  }

  at::Tensor forward(nn::Tape& tape, const at::Tensor& x) override {
    const at::Tensor queries =
        wq_.forward(tape, wq_a_ && q_norm_ ? q_norm_->forward(tape, wq_a_->forward(tape, x)) : x);
    const nn::Tensors latent = wkv_a_.forward(tape, x).split_with_sizes(latent_widths_, 1);
    const nn::Tensors qkv = heads_.forward(
        tape, queries, wkv_b_.forward(tape, kv_norm_.forward(tape, latent[0])), latent[1]);
    return wo_.forward(tape, heads_.values_of(core_.forward(tape, qkv[0], qkv[1], qkv[2])));
  }

  /// The count leaves out the padding, which is no work of the model's.
  [[nodiscard]] int64_t flops_per_token(int64_t seq_len) const override {
    return core_.flops_per_token(seq_len) / (2 * heads_.width()) * key_and_value_width_;
  }
  [[nodiscard]] nn::Support support() const override {
    nn::Support support = nn::Support::all();
    support.bitwise = false;
    return support;
  }

 private:
  std::vector<int64_t> latent_widths_;  ///< The latent's, and that of the key that all heads share.
  int64_t key_and_value_width_;
  std::optional<nn::Linear> wq_a_;
  std::optional<nn::RMSNorm> q_norm_;
  nn::Linear wq_;
  nn::Linear wkv_a_;
  nn::RMSNorm kv_norm_;
  nn::Linear wkv_b_;
  nn::Linear wo_;
  LatentHeads heads_;
  nn::AttentionCore core_;
};

/// Returns a RoPE table for the padded heads. It also carries the softmax's scale, half on the
/// queries and half on the keys: YaRN's mscale, and what makes up for the kernels' dividing by the
/// padded width.
std::shared_ptr<nn::Rope> padded_rope(const ModelSizes& sizes) {
  const LatentWidths widths(sizes);
  const double mscale = sizes.own.real("rope_mscale");
  ModelSizes rotated = sizes;
  rotated.head_dim = widths.rotated;
  rotated.attention_scale = 0;
  // An mscale acts on the full head, in place of YaRN's default factor on the rotated part.
  if (mscale != 0 && sizes.rope_attention_factor == 0) rotated.rope_attention_factor = 1;
  const double scale = sizes.attention_scale > 0
                           ? sizes.attention_scale
                           : 1 / std::sqrt(static_cast<double>(sizes.head_dim));
  const double gain = common::yarn_attention_factor(sizes.rope_scaling, mscale) *
                      std::sqrt(scale * std::sqrt(static_cast<double>(widths.padded())));
  return std::make_shared<nn::Rope>(
      common::rope_of(rotated)->padded(widths.padded() - widths.rotated, 0, gain));
}

std::unique_ptr<nn::Model> build(const ModelSizes& sizes, nn::AttentionBackend backend) {
  const auto make = [&sizes](nn::Module& block, const common::BlockSettings& settings) {
    return std::make_unique<LatentAttention>(block, settings, sizes, LatentWidths(sizes));
  };
  return common::build_decoder(make, sizes, backend, padded_rope);
}

/// The narrow projections see only this rank's tokens, so what is all-gathered is the latent.
parallel::Plan plan(const ModelSizes& sizes) {
  const LatentWidths widths(sizes);
  parallel::Plan attention;
  if (widths.query_rank > 0) {
    attention.emplace_back("wq_a", parallel::sequence_parallel());
    attention.emplace_back("q_norm", parallel::sequence_parallel());
  }
  attention.emplace_back(widths.query_rank > 0 ? "wq_b" : "wq", parallel::colwise());
  attention.emplace_back("wkv_a", parallel::sequence_parallel());
  attention.emplace_back("kv_norm", parallel::sequence_parallel());
  attention.emplace_back("wkv_b", parallel::colwise());
  attention.emplace_back("heads", [](nn::Module& module, const parallel::TensorParallel& parallel) {
    dynamic_cast<LatentHeads&>(module).set_token_exchange(parallel.tokens);
  });
  attention.emplace_back("core", parallel::split_heads());
  attention.emplace_back("wo", parallel::rowwise());
  return common::decoder_plan(sizes, attention);
}

// Hugging Face

constexpr const char* kHfDefaults = R"({
  "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61,
  "num_attention_heads": 128, "max_position_embeddings": 4096, "eos_token_id": 1,
  "attention_bias": false, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
  "qk_rope_head_dim": 64, "v_head_dim": 128, "n_routed_experts": 256, "num_experts_per_tok": 8,
  "moe_intermediate_size": 2048, "n_shared_experts": 1, "first_k_dense_replace": 3, "n_group": 8,
  "topk_group": 4, "norm_topk_prob": true, "routed_scaling_factor": 2.5, "scoring_func": "sigmoid",
  "rope_interleave": true})";

std::vector<HfName> hf_names() {
  // Unlike a Llama's, the stored rotary rows pair neighbours, as ours do.
  std::vector<HfName> names{
      {"attention.wq.weight", "self_attn.q_proj.weight"},
      {"attention.wq_a.weight", "self_attn.q_a_proj.weight"},
      {"attention.wq_a.bias", "self_attn.q_a_proj.bias"},
      {"attention.q_norm.weight", "self_attn.q_a_layernorm.weight"},
      {"attention.wq_b.weight", "self_attn.q_b_proj.weight"},
      {"attention.wkv_a.weight", "self_attn.kv_a_proj_with_mqa.weight"},
      {"attention.wkv_a.bias", "self_attn.kv_a_proj_with_mqa.bias"},
      {"attention.kv_norm.weight", "self_attn.kv_a_layernorm.weight"},
      {"attention.wkv_b.weight", "self_attn.kv_b_proj.weight"},
      {"moe.expert_bias", "mlp.gate.e_score_correction_bias"},
      {"moe.shared_experts.w1.weight", "mlp.shared_experts.gate_proj.weight"},
      {"moe.shared_experts.w3.weight", "mlp.shared_experts.up_proj.weight"},
      {"moe.shared_experts.w2.weight", "mlp.shared_experts.down_proj.weight"},
  };
  for (const HfName& name : hf_expert_names()) names.push_back(name);
  for (const HfName& name : llama3::family().hf_names) {
    if (name.rules.empty()) names.push_back(name);
  }
  return names;
}

/// Returns the rules for a folder whose rotary rows pair the halves of a head, as a Llama's do.
/// They are the last rows of each query's head, and of the latent.
std::vector<HfName> hf_names_without_interleave() {
  std::vector<HfName> names;
  for (HfName name : hf_names()) {
    const bool is_query =
        name.ours == "attention.wq.weight" || name.ours == "attention.wq_b.weight";
    if (!is_query && !name.ours.starts_with("attention.wkv_a.")) continue;
    name.rules = {hf::permuted([is_query](const ModelSizes& sizes, int64_t count) {
      const int64_t width = LatentWidths(sizes).rotated;
      at::Tensor rows = at::arange(count, at::kLong);
      const at::Tensor rotary = rows.view({is_query ? sizes.n_heads : 1, -1}).slice(1, -width);
      rotary.copy_(rotary.index_select(1, hf_rotary_rows(width, width)));
      return rows;
    })};
    names.push_back(name);
  }
  return names;
}

void read_config(const HfFields& config, HfModel& model) {
  ModelSizes& sizes = model.sizes;
  config.expect("num_key_value_heads", sizes.n_heads);
  sizes.head_dim = LatentWidths(sizes).query();
  // DeepSeek's code reads these three keys, and `transformers` ignores them.
  config.expect("scoring_func", "sigmoid");
  config.expect("topk_method", "noaux_tc");
  config.expect("moe_layer_freq", 1);
  if (!config.get<bool>("rope_interleave", false)) {  // As in `transformers`, null is false.
    model.tensor_names = hf_names_without_interleave();
    model.changes_on_export["rope_interleave"] = true;
  }
  const double mscale =
      sizes.rope_type.empty() ? 0 : config.rope().get_or_zero<double>("mscale_all_dim");
  if (mscale != 0 && sizes.rope_type == "yarn") {
    // Beside an mscale, our default factor is 1, and that of `transformers` is YaRN's.
    if (sizes.rope_attention_factor == 0)
      sizes.rope_attention_factor = common::yarn_attention_factor(sizes.rope_scaling);
    if (sizes.rope_attention_factor == 1) sizes.rope_attention_factor = 0;
  }
  set_mscale(sizes, mscale);
}

void write_config(const ModelSizes& sizes, io::Json& config) {
  config.erase("head_dim");  // `transformers` derives it, as the width of the rotary part.
  if (config["q_lora_rank"] == 0) config["q_lora_rank"] = nullptr;
  config["rope_interleave"] = true;
  config["num_nextn_predict_layers"] = 0;
  const double mscale = sizes.own.real("rope_mscale");
  if (mscale == 0) return;
  config["rope_scaling"]["mscale"] = mscale;
  config["rope_scaling"]["mscale_all_dim"] = mscale;
}

}  // namespace

Family family() {
  return {.name = "deepseek_v3",
          .flavors = flavors(),
          .build = build,
          .plan = plan,
          .hf_classes = {{"deepseek_v3", "DeepseekV3ForCausalLM", kHfDefaults, read_config,
                          write_config}},
          .hf_names = hf_names(),
          .keys = latent_keys(),
          .default_sizes = default_sizes(),
          .derive_sizes = derive_sizes,
          .balancing = {.loss = 1e-4, .bias_rate = 1e-3}};
}

}  // namespace meshtrain::models::deepseek_v3
