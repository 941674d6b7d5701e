#pragma once

#include <functional>
#include <memory>

#include "models/common/with_biases.h"
#include "models/sizes.h"
#include "nn/attention_core.h"
#include "nn/linear.h"
#include "nn/model.h"

// The pre-norm decoder that most families share: RMSNorm, rotary attention with grouped heads, and
// a SwiGLU feed-forward (Touvron et al. 2023) or a mixture of them.
namespace meshtrain::models::common {

/// What one block is built from.
struct BlockSettings {
  ModelSizes sizes;
  nn::Init output_init;  ///< smaller in deeper blocks
  std::shared_ptr<nn::Rope> rope;
  nn::AttentionBackend backend;
  int64_t layer = 0;
};

nn::AttentionCore::Heads heads_of(const ModelSizes& sizes);
/// The RoPE table of a model, with its scaling. With latent attention it has only the rotated part
/// of a head.
std::shared_ptr<nn::Rope> rope_of(const ModelSizes& sizes);
/// YaRN's factor on queries and keys, for a context `factor` times as long.
double yarn_attention_factor(double factor, double strength = 1);

/// The first half of a block.
class SelfAttention : public WithBiases {
 public:
  explicit SelfAttention(nn::Module& parent) : WithBiases(parent, "attention") {}

  virtual at::Tensor forward(nn::Tape& tape, const at::Tensor& x) = 0;
  /// Those of the scores and of mixing the values, which have no weights.
  [[nodiscard]] virtual int64_t flops_per_token(int64_t seq_len) const = 0;
};

/// The four projections around an AttentionCore.
class Attention : public SelfAttention {
 public:
  Attention(nn::Module& parent, const BlockSettings& settings);
  at::Tensor forward(nn::Tape& tape, const at::Tensor& x) override;
  [[nodiscard]] int64_t flops_per_token(int64_t seq_len) const override {
    return core_.flops_per_token(seq_len);
  }
  [[nodiscard]] const nn::AttentionCore& core() const { return core_; }

 protected:
  /// Where a related family changes queries and keys, before they are rotated.
  virtual void prepare_heads(nn::Tape& /*tape*/, at::Tensor& /*q*/, at::Tensor& /*k*/) {}
  void add_qkv_biases() { add_biases({&wq_, &wk_, &wv_}); }

 private:
  nn::Linear wq_;
  nn::Linear wk_;
  nn::Linear wv_;
  nn::Linear wo_;
  nn::AttentionCore core_;
};

using MakeAttention = std::function<std::unique_ptr<Attention>(nn::Module&, const BlockSettings&)>;

/// The embedding, `n_layers` blocks with that kind of attention, and the head.
std::unique_ptr<nn::Model> build_with(const MakeAttention& make_attention, const ModelSizes& sizes,
                                      nn::AttentionBackend backend);

using MakeSelfAttention =
    std::function<std::unique_ptr<SelfAttention>(nn::Module&, const BlockSettings&)>;

/// The same for attention of any other form.
std::unique_ptr<nn::Model> build_decoder(const MakeSelfAttention& make_attention,
                                         const ModelSizes& sizes, nn::AttentionBackend backend);

}  // namespace meshtrain::models::common
