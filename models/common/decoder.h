#pragma once

#include <functional>
#include <memory>

#include "models/sizes.h"
#include "nn/attention_core.h"
#include "nn/linear.h"
#include "nn/model.h"

// The pre-norm decoder that most families share: RMSNorm, rotary attention with grouped heads, and
// a SwiGLU feed-forward (Touvron et al. 2023).
namespace meshtrain::models::common {

/// What one block is built from.
struct BlockSettings {
  ModelSizes sizes;
  nn::Init output_init;  ///< smaller in deeper blocks
  std::shared_ptr<nn::Rope> rope;
  nn::AttentionBackend backend;
};

nn::AttentionCore::Heads heads_of(const ModelSizes& sizes);

/// The four projections around an AttentionCore.
class Attention : public nn::Module {
 public:
  Attention(nn::Module& parent, const BlockSettings& settings);
  at::Tensor forward(nn::Tape& tape, const at::Tensor& x);
  [[nodiscard]] const nn::AttentionCore& core() const { return core_; }

 protected:
  /// Where a related family changes queries and keys, before they are rotated.
  virtual void prepare_heads(nn::Tape& /*tape*/, at::Tensor& /*q*/, at::Tensor& /*k*/) {}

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

}  // namespace meshtrain::models::common
