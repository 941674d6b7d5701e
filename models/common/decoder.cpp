#include "models/common/decoder.h"

#include <cmath>

#include "diagnostics/text.h"
#include "models/common/feed_forward.h"
#include "nn/embedding.h"
#include "nn/lm_head.h"
#include "nn/rms_norm.h"

namespace meshtrain::models::common {
namespace {

nn::Init head_init(const ModelSizes& sizes) {
  const double std = 1 / std::sqrt(static_cast<double>(sizes.dim));
  return nn::Init::truncated_normal(std, 3 * std);
}

class Block final : public nn::Unit {
 public:
  Block(nn::Module& parent, int64_t index, const BlockSettings& settings,
        const MakeSelfAttention& make_attention)
      : Unit(parent, concat("layers.", index)),
        attention_(make_attention(*this, settings)),
        feed_forward_(make_feed_forward(*this, settings.sizes, index, settings.output_init)),
        attention_norm_(*this, "attention_norm", settings.sizes.dim, settings.sizes.norm_eps),
        ffn_norm_(*this, "ffn_norm", settings.sizes.dim, settings.sizes.norm_eps) {}

  at::Tensor forward(nn::Tape& tape, const at::Tensor& stream) override {
    const at::Tensor attended = attention_->forward(tape, attention_norm_.forward(tape, stream));
    const auto [sum, normed] = ffn_norm_.add_and_forward(tape, stream, attended);
    return feed_forward_->forward(tape, normed, sum);
  }

  [[nodiscard]] int64_t flops_per_token(int64_t seq_len) const override {
    return nn::weight_flops_per_token(*this) + attention_->flops_per_token(seq_len);
  }

 private:
  std::unique_ptr<SelfAttention> attention_;
  std::unique_ptr<FeedForward> feed_forward_;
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
    // With an mscale, the factor is on the whole head instead.
    const double usual = settled.rope_mscale != 0 ? 1 : yarn_attention_factor(scaling.factor);
    scaling.attention_factor =
        settled.rope_attention_factor != 0 ? settled.rope_attention_factor : usual;
  }
  const int64_t rotated = sizes.has_latent_attention() ? sizes.qk_rope_head_dim : sizes.head_dim;
  return std::make_shared<nn::Rope>(rotated, sizes.rope_theta, scaling);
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
}

at::Tensor Attention::forward(nn::Tape& tape, const at::Tensor& x) {
  nn::Tensors qkv = nn::Linear::forward_together(tape, x, {&wq_, &wk_, &wv_});
  prepare_heads(tape, qkv[0], qkv[1]);
  return wo_.forward(tape, core_.forward(tape, qkv[0], qkv[1], qkv[2]));
}

std::unique_ptr<nn::Model> build_with(const MakeAttention& make_attention, const ModelSizes& sizes,
                                      nn::AttentionBackend backend) {
  return build_decoder(make_attention, sizes, backend);
}

std::unique_ptr<nn::Model> build_decoder(const MakeSelfAttention& make_attention,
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

}  // namespace meshtrain::models::common
