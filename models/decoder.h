#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "models/feed_forward.h"
#include "models/sizes.h"
#include "models/with_biases.h"
#include "nn/attention_core.h"
#include "nn/linear.h"
#include "nn/model.h"
#include "nn/rms_norm.h"
#include "parallel/tensor/plan.h"

// The decoder that most families share: RMSNorm, rotary attention with grouped heads, and a SwiGLU
// feed-forward (Touvron et al. 2023) or a mixture of them. The options in ModelSizes vary it.
namespace meshtrain::models::common {

/// What one block is built from.
struct BlockSettings {
  ModelSizes sizes;
  nn::Init output_init;  ///< It is smaller in deeper blocks.
  std::shared_ptr<nn::Rope> rope;
  nn::AttentionBackend backend;
  int64_t layer = 0;
};

nn::AttentionCore::Heads heads_of(const ModelSizes& sizes);
nn::NormGain gain_of(const ModelSizes& sizes);
/// Returns the RoPE table of a model, with its scaling. It also carries `attention_scale`.
std::shared_ptr<nn::Rope> rope_of(const ModelSizes& sizes);
/// Returns YaRN's factor on queries and keys, for a context `factor` times as long.
double yarn_attention_factor(double factor, double strength = 1);

/// The first half of a block.
class SelfAttention : public WithBiases {
 public:
  explicit SelfAttention(nn::Module& parent, std::string_view name = "attention")
      : WithBiases(parent, name) {}

  virtual at::Tensor forward(nn::Tape& tape, const at::Tensor& x) = 0;
  /// Returns the FLOPs of the scores and of mixing the values, which have no weights.
  [[nodiscard]] virtual int64_t flops_per_token(int64_t seq_len) const = 0;
  /// A block supports only what its attention does.
  [[nodiscard]] virtual nn::Support support() const { return {}; }
};

/// The four projections around an AttentionCore, perhaps with QK-norm and a gate.
class Attention : public SelfAttention {
 public:
  Attention(nn::Module& parent, const BlockSettings& settings);
  at::Tensor forward(nn::Tape& tape, const at::Tensor& x) override;
  [[nodiscard]] int64_t flops_per_token(int64_t seq_len) const override {
    return core_.flops_per_token(seq_len);
  }
  [[nodiscard]] nn::Support support() const override;

 protected:
  /// A related family may change each token's queries and keys here, after QK-norm and before RoPE.
  virtual void prepare_heads(nn::Tape& /*tape*/, at::Tensor& /*q*/, at::Tensor& /*k*/) {}
  void add_qkv_biases() { add_biases({&wq_, &wk_, &wv_}); }

 private:
  nn::Linear wq_;
  nn::Linear wk_;
  nn::Linear wv_;
  std::unique_ptr<nn::Linear> wg_;  ///< The gate follows the three, so that it shares their GEMM.
  nn::Linear wo_;
  nn::AttentionCore core_;
  std::optional<nn::RMSNorm> q_norm_;
  std::optional<nn::RMSNorm> k_norm_;
  bool has_fixed_order_;
};

using MakeAttention =
    std::function<std::unique_ptr<SelfAttention>(nn::Module&, const BlockSettings&)>;
/// Gets the sizes with one kind of layer's RoPE. Their `rope_fraction` is 0 if it has none.
using MakeRope = std::function<std::shared_ptr<nn::Rope>(const ModelSizes&)>;

/// Builds the embedding, `n_layers` blocks with that kind of attention, and the head.
std::unique_ptr<nn::Model> build_decoder(const MakeAttention& make_attention,
                                         const ModelSizes& sizes, nn::AttentionBackend backend,
                                         const MakeRope& make_rope = rope_of);

/// A family's `build`, for a decoder whose attention has that type.
template <class AttentionType>
std::unique_ptr<nn::Model> decoder_with(const ModelSizes& sizes, nn::AttentionBackend backend) {
  return build_decoder(std::make_unique<AttentionType, nn::Module&, const BlockSettings&>, sizes,
                       backend);
}

/// Returns the plan of the modules in an `Attention`.
parallel::Plan attention_plan(const ModelSizes& sizes);
/// Returns the plan of the decoder, given that of the modules in its attention.
parallel::Plan decoder_plan(const ModelSizes& sizes, const parallel::Plan& attention);

}  // namespace meshtrain::models::common
