#include "models/decoder.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "diagnostics/error.h"
#include "diagnostics/text.h"
#include "nn/embedding.h"
#include "nn/lm_head.h"
#include "parallel/tensor/styles.h"

namespace meshtrain::models::common {
namespace {

nn::Init head_init(const ModelSizes& sizes) {
  const double std = 1 / std::sqrt(static_cast<double>(sizes.dim));
  return nn::Init::truncated_normal(std, 3 * std);
}

at::Tensor scaled(const at::Tensor& x, double factor) { return factor == 1 ? x : x.mul(factor); }

/// What a block does around one of its two sublayers: its norms, and the factor on its result.
class Wrapping {
 public:
  Wrapping(nn::Module& block, std::string_view name, const ModelSizes& sizes)
      : scale_(sizes.residual_scale) {
    if (sizes.norm_position != "after")
      before_.emplace(block, concat(name, "_norm"), sizes.dim, sizes.norm_eps, gain_of(sizes));
    if (sizes.norm_position != "before")
      after_.emplace(block, concat(name, "_post_norm"), sizes.dim, sizes.norm_eps, gain_of(sizes));
  }

  /// Returns the sublayer's input.
  at::Tensor enter(nn::Tape& tape, const at::Tensor& stream) {
    return before_ ? before_->forward(tape, stream) : stream;
  }
  /// Adds the previous sublayer's branch to the stream, and returns that with the sublayer's input.
  nn::RMSNorm::Result add_and_enter(nn::Tape& tape, const at::Tensor& stream,
                                    const at::Tensor& branch) {
    if (before_) return before_->add_and_forward(tape, stream, branch);
    const at::Tensor sum = stream.add(branch);
    return {.sum = sum, .normed = sum};
  }
  /// Makes the sublayer's result the branch that is added to the stream.
  at::Tensor leave(nn::Tape& tape, const at::Tensor& result) {
    return scaled(after_ ? after_->forward(tape, result) : result, scale_);
  }
  [[nodiscard]] bool changes_result() const { return after_ || scale_ != 1; }

 private:
  std::optional<nn::RMSNorm> before_;
  std::optional<nn::RMSNorm> after_;
  double scale_;
};

class Block final : public nn::Unit {
 public:
  Block(nn::Module& parent, int64_t index, const BlockSettings& settings,
        const MakeAttention& make_attention)
      : Unit(parent, concat("layers.", index)),
        attention_(make_attention(*this, settings)),
        feed_forward_(*this, settings.sizes, index, settings.output_init),
        around_attention_(*this, "attention", settings.sizes),
        around_ffn_(*this, "ffn", settings.sizes) {}

  at::Tensor forward(nn::Tape& tape, const at::Tensor& stream) override {
    const at::Tensor attended = around_attention_.leave(
        tape, attention_->forward(tape, around_attention_.enter(tape, stream)));
    const auto [sum, normed] = around_ffn_.add_and_enter(tape, stream, attended);
    if (!around_ffn_.changes_result()) return feed_forward_.forward(tape, normed, sum);
    return sum.add(around_ffn_.leave(tape, feed_forward_.forward(tape, normed, {})));
  }

  [[nodiscard]] int64_t flops_per_token(int64_t seq_len) const override {
    return nn::weight_flops_per_token(*this) + attention_->flops_per_token(seq_len);
  }
  [[nodiscard]] nn::Support support() const override {
    return attention_->support() & feed_forward_.support();
  }

 private:
  std::unique_ptr<SelfAttention> attention_;
  FeedForward feed_forward_;
  Wrapping around_attention_;
  Wrapping around_ffn_;
};

class Input final : public nn::Unit {
 public:
  Input(nn::Module& parent, const ModelSizes& sizes)
      : Unit(parent, ""),
        embedding_(
            *this, "tok_embeddings", sizes.vocab_size, sizes.dim,
            sizes.tie_embeddings ? head_init(sizes) : nn::Init::normal(1 / sizes.embedding_scale)),
        scale_(sizes.embedding_scale) {}

  at::Tensor forward(nn::Tape& tape, const at::Tensor& /*stream*/) override {
    return scaled(embedding_.forward(tape), scale_);
  }

  [[nodiscard]] int64_t flops_per_token(int64_t /*seq_len*/) const override { return 0; }
  [[nodiscard]] bool backward_reads_weights() const override { return false; }
  [[nodiscard]] nn::Support support() const override { return nn::Support::all(); }
  [[nodiscard]] nn::Parameter& weight() const { return embedding_.weight(); }

 private:
  nn::Embedding embedding_;
  double scale_;
};

class Output final : public nn::Unit {
 public:
  Output(nn::Module& parent, const ModelSizes& sizes, nn::Parameter& embedding)
      : Unit(parent, ""),
        norm_(*this, "norm", sizes.dim, sizes.norm_eps, gain_of(sizes)),
        head_(sizes.tie_embeddings
                  ? nn::LmHead(*this, "output", embedding)
                  : nn::LmHead(*this, "output", sizes.dim, sizes.vocab_size, head_init(sizes))),
        scale_(1 / sizes.logit_divisor) {
    head_.set_soft_cap(sizes.logit_soft_cap);
  }

  at::Tensor forward(nn::Tape& tape, const at::Tensor& stream) override {
    // The head is linear, and its input is far smaller than the logits.
    return head_.forward(tape, scaled(norm_.forward(tape, stream), scale_));
  }
  [[nodiscard]] nn::Support support() const override { return nn::Support::all(); }

 private:
  nn::RMSNorm norm_;
  nn::LmHead head_;
  double scale_;
};

void add_long_rope(const ModelSizes& sizes, nn::RopeScaling& scaling) {
  for (const auto& [key, factors] : {std::pair("short", &sizes.rope_short_factors),
                                     std::pair("long", &sizes.rope_long_factors)}) {
    if (2 * std::ssize(*factors) == sizes.rotated_dim()) continue;
    throw InputError("model.rope_", key, "_factors has ", counted(std::ssize(*factors), "number"),
                     "; it needs one for each of the ", sizes.rotated_dim() / 2,
                     " pairs that RoPE rotates");
  }
  scaling.type = nn::RopeScaling::Type::kLongRope;
  scaling.short_factors = sizes.rope_short_factors;
  scaling.long_factors = sizes.rope_long_factors;
  const double context = std::max(static_cast<double>(sizes.rope_original_context), 2.0);
  scaling.attention_factor =
      std::sqrt(1 + (std::log(std::max(scaling.factor, 1.0)) / std::log(context)));
}

nn::RopeScaling scaling_of(ModelSizes sizes) {
  sizes.settle_rope();
  nn::RopeScaling scaling{.factor = sizes.rope_scaling};
  if (sizes.rope_type == "linear") {
    scaling.type = nn::RopeScaling::Type::kLinear;
  } else if (!sizes.rope_type.empty()) {
    scaling.original_context = sizes.rope_original_context;
    scaling.slow_turns = sizes.rope_slow_turns;
    scaling.fast_turns = sizes.rope_fast_turns;
  }
  if (sizes.rope_type == "yarn") {
    scaling.type = nn::RopeScaling::Type::kYarn;
    scaling.rounds_ramp = !sizes.rope_smooth_ramp;
    scaling.attention_factor = yarn_attention_factor(scaling.factor);
  }
  if (sizes.rope_type == "longrope" && sizes.rope_fraction > 0) add_long_rope(sizes, scaling);
  if (sizes.rope_attention_factor != 0) scaling.attention_factor = sizes.rope_attention_factor;
  return scaling;
}

/// The RoPE tables of a model. Layers of one kind share theirs, which is computed once a step.
class RopeTables {
 public:
  RopeTables(const ModelSizes& sizes, const MakeRope& make)
      : sizes_(&sizes), full_(make(sizes)), windowed_(full_) {
    if (sizes.window_rope_theta > 0 || sizes.window_rope_scaling > 0)
      windowed_ = make(sizes.with_window_rope());
    ModelSizes unrotated = sizes;
    unrotated.rope_fraction = 0;
    if (!sizes.rope_pattern.empty()) none_ = make(unrotated);
  }

  [[nodiscard]] std::shared_ptr<nn::Rope> of(int64_t layer) const {
    if (!sizes_->has_rope(layer)) return none_;
    return sizes_->window_of(layer) > 0 ? windowed_ : full_;
  }

 private:
  const ModelSizes* sizes_;
  std::shared_ptr<nn::Rope> full_;
  std::shared_ptr<nn::Rope> windowed_;
  std::shared_ptr<nn::Rope> none_;
};

}  // namespace

nn::AttentionCore::Heads heads_of(const ModelSizes& sizes) {
  return {.query = sizes.n_heads, .key_value = sizes.n_kv_heads, .dim = sizes.head_dim};
}

double yarn_attention_factor(double factor, double strength) {
  return 1 + (0.1 * strength * std::log(std::max(factor, 1.0)));
}

nn::NormGain gain_of(const ModelSizes& sizes) {
  return sizes.zero_centered_norms ? nn::NormGain::kOnePlusWeight : nn::NormGain::kWeight;
}

std::shared_ptr<nn::Rope> rope_of(const ModelSizes& sizes) {
  // The kernels divide the scores by sqrt(head_dim). The rest is half on queries and half on keys.
  const double width = std::sqrt(static_cast<double>(sizes.head_dim));
  const double gain = sizes.attention_scale > 0 ? std::sqrt(sizes.attention_scale * width) : 1;
  const nn::Rope rotated(sizes.rotated_dim(), sizes.rope_theta, scaling_of(sizes));
  return std::make_shared<nn::Rope>(rotated.padded(0, sizes.head_dim - sizes.rotated_dim(), gain));
}

Attention::Attention(nn::Module& parent, const BlockSettings& settings)
    : SelfAttention(parent),
      wq_(*this, "wq", settings.sizes.dim, settings.sizes.n_heads * settings.sizes.head_dim,
          block_init()),
      wk_(*this, "wk", settings.sizes.dim, settings.sizes.n_kv_heads * settings.sizes.head_dim,
          block_init()),
      wv_(*this, "wv", settings.sizes.dim, settings.sizes.n_kv_heads * settings.sizes.head_dim,
          block_init()),
      wg_(settings.sizes.attention_gate
              ? std::make_unique<nn::Linear>(*this, "wg", settings.sizes.dim,
                                             wq_.weight().shape()[0], block_init())
              : nullptr),
      wo_(*this, "wo", settings.sizes.n_heads * settings.sizes.head_dim, settings.sizes.dim,
          settings.output_init),
      core_(*this, "core", heads_of(settings.sizes), settings.rope, settings.backend),
      // ATen's sigmoid rounds the end of a tensor differently, and the sum of squares over all
      // heads follows the mesh.
      has_fixed_order_(!wg_ && settings.sizes.qk_norm != "projection") {
  const ModelSizes& sizes = settings.sizes;
  if (sizes.attention_bias) add_biases({&wq_, &wk_, &wv_, &wo_});
  if (sizes.attention_bias && wg_) add_biases({wg_.get()});
  core_.set_sliding_window(sizes.window_of(settings.layer));
  if (sizes.attention_sinks) core_.add_sinks();
  if (sizes.qk_norm != "none") {
    const auto width = [&](int64_t heads) {
      return (sizes.qk_norm == "head" ? 1 : heads) * sizes.head_dim;
    };
    q_norm_.emplace(*this, "q_norm", width(sizes.n_heads), sizes.norm_eps, gain_of(sizes));
    k_norm_.emplace(*this, "k_norm", width(sizes.n_kv_heads), sizes.norm_eps, gain_of(sizes));
  }
}

nn::Support Attention::support() const {
  nn::Support support = nn::Support::all();
  support.bitwise = has_fixed_order_;
  return support;
}

at::Tensor Attention::forward(nn::Tape& tape, const at::Tensor& x) {
  std::vector<nn::Linear*> projections{&wq_, &wk_, &wv_};
  if (wg_) projections.push_back(wg_.get());
  nn::Tensors qkv = nn::Linear::forward_together(tape, x, projections);
  if (q_norm_) qkv[0] = q_norm_->forward(tape, qkv[0]);
  if (k_norm_) qkv[1] = k_norm_->forward(tape, qkv[1]);
  prepare_heads(tape, qkv[0], qkv[1]);
  const at::Tensor mixed = core_.forward(tape, qkv[0], qkv[1], qkv[2]);
  return wo_.forward(tape, wg_ ? mixed.mul(qkv[3].sigmoid()) : mixed);
}

std::unique_ptr<nn::Model> build_decoder(const MakeAttention& make_attention,
                                         const ModelSizes& sizes, nn::AttentionBackend backend,
                                         const MakeRope& make_rope) {
  auto model = std::make_unique<nn::Model>(sizes.dim);
  const Input& input = model->add_unit<Input>(sizes);
  const RopeTables ropes(sizes, make_rope);
  for (int64_t layer = 0; layer < sizes.n_layers; ++layer) {
    const double std = block_init().std / std::sqrt(2 * static_cast<double>(layer + 1));
    const BlockSettings settings{.sizes = sizes,
                                 .output_init = block_init(std),
                                 .rope = ropes.of(layer),
                                 .backend = backend,
                                 .layer = layer};
    model->add_unit<Block>(layer, settings, make_attention);
  }
  model->add_unit<Output>(sizes, input.weight());
  return model;
}

parallel::Plan attention_plan(const ModelSizes& sizes) {
  const nn::AttentionCore::Heads heads = heads_of(sizes);
  parallel::Plan plan{{"wq", parallel::colwise()},
                      {"wk", parallel::key_value_heads(heads)},
                      {"wv", parallel::key_value_heads(heads)},
                      {"core", parallel::split_heads()},
                      {"wo", parallel::rowwise()}};
  if (sizes.attention_gate) plan.emplace_back("wg", parallel::colwise());
  if (sizes.qk_norm == "head") plan.emplace_back("[qk]_norm", parallel::sequence_parallel());
  if (sizes.qk_norm == "projection") {
    plan.emplace_back("q_norm",
                      parallel::norm_across_heads(
                          {.query = heads.query, .key_value = heads.query, .dim = heads.dim}));
    plan.emplace_back("k_norm", parallel::norm_across_heads(heads));
  }
  return plan;
}

parallel::Plan decoder_plan(const ModelSizes& sizes, const parallel::Plan& attention) {
  parallel::Plan plan{{"tok_embeddings", parallel::vocabulary_parallel_embedding()},
                      {"layers.*.*_norm", parallel::sequence_parallel()}};
  for (const auto& [name, style] : attention)
    plan.emplace_back("layers.*.attention." + name, style);
  std::ranges::copy(feed_forward_plan(sizes), std::back_inserter(plan));
  plan.emplace_back("norm", parallel::sequence_parallel());
  plan.emplace_back("output", parallel::vocabulary_parallel_loss());
  return plan;
}

}  // namespace meshtrain::models::common
