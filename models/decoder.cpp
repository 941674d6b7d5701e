#include "models/decoder.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "diagnostics/text.h"
#include "nn/embedding.h"
#include "nn/lm_head.h"
#include "nn/rms_norm.h"
#include "parallel/tensor/styles.h"

namespace meshtrain::models::common {
namespace {

nn::Init head_init(const ModelSizes& sizes) {
  const double std = 1 / std::sqrt(static_cast<double>(sizes.dim));
  return nn::Init::truncated_normal(std, 3 * std);
}

class Block final : public nn::Unit {
 public:
  Block(nn::Module& parent, int64_t index, const BlockSettings& settings,
        const MakeAttention& make_attention)
      : Unit(parent, concat("layers.", index)),
        attention_(make_attention(*this, settings)),
        feed_forward_(*this, settings.sizes, index, settings.output_init),
        attention_norm_(*this, "attention_norm", settings.sizes.dim, settings.sizes.norm_eps),
        ffn_norm_(*this, "ffn_norm", settings.sizes.dim, settings.sizes.norm_eps) {}

  at::Tensor forward(nn::Tape& tape, const at::Tensor& stream) override {
    const at::Tensor attended = attention_->forward(tape, attention_norm_.forward(tape, stream));
    const auto [sum, normed] = ffn_norm_.add_and_forward(tape, stream, attended);
    return feed_forward_.forward(tape, normed, sum);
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
  nn::RMSNorm attention_norm_;
  nn::RMSNorm ffn_norm_;
};

class Input final : public nn::Unit {
 public:
  Input(nn::Module& parent, const ModelSizes& sizes)
      : Unit(parent, ""),
        embedding_(*this, "tok_embeddings", sizes.vocab_size, sizes.dim,
                   sizes.tie_embeddings ? head_init(sizes) : nn::Init::normal(1)) {}

  at::Tensor forward(nn::Tape& tape, const at::Tensor& /*stream*/) override {
    return embedding_.forward(tape);
  }

  [[nodiscard]] int64_t flops_per_token(int64_t /*seq_len*/) const override { return 0; }
  [[nodiscard]] bool backward_reads_weights() const override { return false; }
  [[nodiscard]] nn::Support support() const override { return nn::Support::all(); }
  [[nodiscard]] nn::Parameter& weight() const { return embedding_.weight(); }

 private:
  nn::Embedding embedding_;
};

class Output final : public nn::Unit {
 public:
  Output(nn::Module& parent, const ModelSizes& sizes, nn::Parameter& embedding)
      : Unit(parent, ""),
        norm_(*this, "norm", sizes.dim, sizes.norm_eps),
        head_(sizes.tie_embeddings
                  ? nn::LmHead(*this, "output", embedding)
                  : nn::LmHead(*this, "output", sizes.dim, sizes.vocab_size, head_init(sizes))) {}

  at::Tensor forward(nn::Tape& tape, const at::Tensor& stream) override {
    return head_.forward(tape, norm_.forward(tape, stream));
  }
  [[nodiscard]] nn::Support support() const override { return nn::Support::all(); }

 private:
  nn::RMSNorm norm_;
  nn::LmHead head_;
};

}  // namespace

nn::AttentionCore::Heads heads_of(const ModelSizes& sizes) {
  return {.query = sizes.n_heads, .key_value = sizes.n_kv_heads, .dim = sizes.head_dim};
}

double yarn_attention_factor(double factor, double strength) {
  return 1 + (0.1 * strength * std::log(std::max(factor, 1.0)));
}

std::shared_ptr<nn::Rope> rope_of(const ModelSizes& sizes) {
  ModelSizes settled = sizes;
  settled.settle_rope();
  nn::RopeScaling scaling{.factor = settled.rope_scaling};
  if (settled.rope_type == "linear") {
    scaling.type = nn::RopeScaling::Type::kLinear;
  } else if (!settled.rope_type.empty()) {
    scaling.original_context = settled.rope_original_context;
    scaling.slow_turns = settled.rope_slow_turns;
    scaling.fast_turns = settled.rope_fast_turns;
  }
  if (settled.rope_type == "yarn") {
    scaling.type = nn::RopeScaling::Type::kYarn;
    scaling.rounds_ramp = !settled.rope_smooth_ramp;
    scaling.attention_factor = settled.rope_attention_factor != 0
                                   ? settled.rope_attention_factor
                                   : yarn_attention_factor(scaling.factor);
  }
  return std::make_shared<nn::Rope>(sizes.head_dim, sizes.rope_theta, scaling);
}

Attention::Attention(nn::Module& parent, const BlockSettings& settings)
    : SelfAttention(parent),
      wq_(*this, "wq", settings.sizes.dim, settings.sizes.n_heads * settings.sizes.head_dim,
          block_init()),
      wk_(*this, "wk", settings.sizes.dim, settings.sizes.n_kv_heads * settings.sizes.head_dim,
          block_init()),
      wv_(*this, "wv", settings.sizes.dim, settings.sizes.n_kv_heads * settings.sizes.head_dim,
          block_init()),
      wo_(*this, "wo", settings.sizes.n_heads * settings.sizes.head_dim, settings.sizes.dim,
          settings.output_init),
      core_(*this, "core", heads_of(settings.sizes), settings.rope, settings.backend) {
  if (settings.sizes.attention_bias) add_biases({&wq_, &wk_, &wv_, &wo_});
  core_.set_sliding_window(settings.sizes.window_of(settings.layer));
  if (settings.sizes.attention_sinks) core_.add_sinks();
}

at::Tensor Attention::forward(nn::Tape& tape, const at::Tensor& x) {
  nn::Tensors qkv = nn::Linear::forward_together(tape, x, {&wq_, &wk_, &wv_});
  prepare_heads(tape, qkv[0], qkv[1]);
  return wo_.forward(tape, core_.forward(tape, qkv[0], qkv[1], qkv[2]));
}

std::unique_ptr<nn::Model> build_decoder(const MakeAttention& make_attention,
                                         const ModelSizes& sizes, nn::AttentionBackend backend) {
  auto model = std::make_unique<nn::Model>(sizes.dim);
  const Input& input = model->add_unit<Input>(sizes);
  const auto rope = rope_of(sizes);
  for (int64_t layer = 0; layer < sizes.n_layers; ++layer) {
    const double std = block_init().std / std::sqrt(2 * static_cast<double>(layer + 1));
    const BlockSettings settings{.sizes = sizes,
                                 .output_init = block_init(std),
                                 .rope = rope,
                                 .backend = backend,
                                 .layer = layer};
    model->add_unit<Block>(layer, settings, make_attention);
  }
  model->add_unit<Output>(sizes, input.weight());
  return model;
}

parallel::Plan decoder_plan(const ModelSizes& sizes, const parallel::Plan& attention) {
  parallel::Plan plan{
      {"tok_embeddings", parallel::vocabulary_parallel_embedding()},
      {"layers.*.attention_norm", parallel::sequence_parallel()},
      {"layers.*.ffn_norm", parallel::sequence_parallel()},
  };
  for (const auto& [name, style] : attention)
    plan.emplace_back("layers.*.attention." + name, style);
  std::ranges::copy(feed_forward_plan(sizes), std::back_inserter(plan));
  plan.emplace_back("norm", parallel::sequence_parallel());
  plan.emplace_back("output", parallel::vocabulary_parallel_loss());
  return plan;
}

}  // namespace meshtrain::models::common
