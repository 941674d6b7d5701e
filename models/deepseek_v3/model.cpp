#include "models/deepseek_v3/model.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "models/common/feed_forward.h"
#include "nn/rms_norm.h"

namespace meshtrain::models::deepseek_v3 {
namespace {

using common::block_init;

/// DeepSeek's code and `transformers` both have it, whatever the other norms' is.
constexpr double kLatentNormEps = 1e-6;

/// Even, since RoPE takes pairs.
int64_t padded_width(const ModelSizes& sizes) {
  return std::max(sizes.qk_nope_head_dim + sizes.qk_rope_head_dim,
                  sizes.v_head_dim + (sizes.v_head_dim % 2));
}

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

/// The last `count` values of each head.
at::Tensor head_ends(const at::Tensor& rows, int64_t width, int64_t count) {
  return as_heads(rows, width).slice(2, width - count);
}

/// Multi-head latent attention (DeepSeek-AI 2024): keys and values, and perhaps queries, come
/// through a narrow normalised projection.
class LatentAttention final : public common::SelfAttention {
 public:
  LatentAttention(nn::Module& parent, const common::BlockSettings& settings,
                  const ModelSizes& sizes, std::shared_ptr<nn::Rope> rope)
      : SelfAttention(parent),
        latent_widths_{sizes.kv_lora_rank, sizes.qk_rope_head_dim},
        key_and_value_width_(sizes.head_dim + sizes.v_head_dim),
        wq_(*this, sizes.q_lora_rank > 0 ? "wq_b" : "wq",
            sizes.q_lora_rank > 0 ? sizes.q_lora_rank : sizes.dim, sizes.n_heads * sizes.head_dim,
            block_init()),
        wkv_a_(*this, "wkv_a", sizes.dim, sizes.kv_lora_rank + sizes.qk_rope_head_dim,
               block_init()),
        kv_norm_(*this, "kv_norm", sizes.kv_lora_rank, kLatentNormEps),
        wkv_b_(*this, "wkv_b", sizes.kv_lora_rank,
               sizes.n_heads * (sizes.qk_nope_head_dim + sizes.v_head_dim), block_init()),
        wo_(*this, "wo", sizes.n_heads * sizes.v_head_dim, sizes.dim, settings.output_init),
        heads_(*this, sizes),
        core_(*this, "core",
              {.query = sizes.n_heads, .key_value = sizes.n_heads, .dim = heads_.width()},
              std::move(rope), settings.backend) {
    core_.set_sliding_window(sizes.window_of(settings.layer));
    if (sizes.attention_bias) add_biases({&wkv_a_, &wo_});
    if (sizes.q_lora_rank == 0) return;
    wq_a_.emplace(*this, "wq_a", sizes.dim, sizes.q_lora_rank, block_init());
    q_norm_.emplace(*this, "q_norm", sizes.q_lora_rank, kLatentNormEps);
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

  /// Without the padding, which is no work of the model's.
  [[nodiscard]] int64_t flops_per_token(int64_t seq_len) const override {
    return core_.flops_per_token(seq_len) / (2 * heads_.width()) * key_and_value_width_;
  }

 private:
  std::vector<int64_t> latent_widths_;  ///< of the latent, and of the key that all heads share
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

/// The table also carries the softmax's scale, half on the queries and half on the keys: YaRN's
/// mscale, and what makes up for the kernels' dividing by the padded width.
std::shared_ptr<nn::Rope> whole_head_rope(const ModelSizes& sizes) {
  const int64_t width = padded_width(sizes);
  const double gain =
      common::yarn_attention_factor(sizes.rope_scaling, sizes.rope_mscale) *
      std::pow(static_cast<double>(width) / static_cast<double>(sizes.head_dim), 0.25);
  return std::make_shared<nn::Rope>(
      common::rope_of(sizes)->behind(width - sizes.qk_rope_head_dim, gain));
}

}  // namespace

LatentHeads::LatentHeads(nn::Module& parent, const ModelSizes& sizes)
    : Module(parent, "heads"),
      unrotated_(sizes.qk_nope_head_dim),
      rotated_(sizes.qk_rope_head_dim),
      value_(sizes.v_head_dim),
      width_(padded_width(sizes)) {}

nn::Tensors LatentHeads::forward(nn::Tape& tape, const at::Tensor& queries,
                                 const at::Tensor& keys_and_values,
                                 const at::Tensor& shared_key) const {
  const int64_t query = unrotated_ + rotated_;
  const auto backward = [this, query](const nn::Tensors& grads) {
    const nn::Tensors of_keys =
        head_ends(grads[1], width_, query).split_with_sizes({unrotated_, rotated_}, 2);
    return nn::Tensors{
        head_ends(grads[0], width_, query).contiguous().flatten(1),
        joined_heads({of_keys[0], head_ends(grads[2], width_, value_)}, unrotated_ + value_),
        tokens_.sum(of_keys[1].sum(1))};
  };
  return tape.apply({this}, {queries, keys_and_values, shared_key}, [&](const nn::Tensors& inputs) {
    const nn::Tensors own =
        as_heads(inputs[1], unrotated_ + value_).split_with_sizes({unrotated_, value_}, 2);
    return nn::LeafResult{
        .outputs = {joined_heads({as_heads(inputs[0], query)}, width_),
                    joined_heads({own[0], tokens_.gather(inputs[2]).unsqueeze(1)}, width_),
                    joined_heads({own[1]}, width_)},
        .backward = backward};
  });
}

at::Tensor LatentHeads::values_of(const at::Tensor& mixed) const {
  return value_ == width_ ? mixed : head_ends(mixed, width_, value_).contiguous().flatten(1);
}

std::unique_ptr<nn::Model> build(const ModelSizes& sizes, nn::AttentionBackend backend) {
  const auto make = [rope = whole_head_rope(sizes)](nn::Module& block,
                                                    const common::BlockSettings& settings) {
    return std::make_unique<LatentAttention>(block, settings, settings.sizes, rope);
  };
  return common::build_decoder(make, sizes, backend);
}

}  // namespace meshtrain::models::deepseek_v3
