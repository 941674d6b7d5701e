#pragma once

#include <memory>

#include "models/common/decoder.h"
#include "nn/token_exchange.h"

namespace meshtrain::models::deepseek_v3 {

/// Lays the parts of latent attention out as the queries, keys and values of an AttentionCore. Each
/// head's key gets the rotary part that all heads share. The kernels take heads of one width, so
/// the narrower ones are padded with zeros.
class LatentHeads final : public nn::Module {
 public:
  LatentHeads(nn::Module& parent, const ModelSizes& sizes);

  /// `keys_and_values` has each head's unrotated key and then its value.
  nn::Tensors forward(nn::Tape& tape, const at::Tensor& queries, const at::Tensor& keys_and_values,
                      const at::Tensor& shared_key) const;
  /// Takes the padding off the core's result.
  [[nodiscard]] at::Tensor values_of(const at::Tensor& mixed) const;

  [[nodiscard]] int64_t width() const { return width_; }
  /// Under sequence parallelism the shared key comes with only this rank's tokens.
  void set_token_exchange(nn::ExchangeSlot tokens) { tokens_ = std::move(tokens); }

 private:
  int64_t unrotated_;
  int64_t rotated_;
  int64_t value_;
  int64_t width_;
  nn::ExchangeSlot tokens_;
};

/// DeepSeek-V3 (DeepSeek-AI 2024): the common decoder with multi-head latent attention.
std::unique_ptr<nn::Model> build(const ModelSizes& sizes, nn::AttentionBackend backend);

}  // namespace meshtrain::models::deepseek_v3
