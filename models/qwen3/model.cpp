#include "models/qwen3/model.h"

#include "nn/rms_norm.h"

namespace meshtrain::models::qwen3 {
namespace {

class Attention final : public common::Attention {
 public:
  Attention(nn::Module& parent, const common::BlockSettings& settings)
      : common::Attention(parent, settings),
        q_norm_(*this, "q_norm", settings.sizes.head_dim, settings.sizes.norm_eps),
        k_norm_(*this, "k_norm", settings.sizes.head_dim, settings.sizes.norm_eps) {}

 protected:
  void prepare_heads(nn::Tape& tape, at::Tensor& q, at::Tensor& k) override {
    q = q_norm_.forward(tape, q);
    k = k_norm_.forward(tape, k);
  }

 private:
  nn::RMSNorm q_norm_;
  nn::RMSNorm k_norm_;
};

}  // namespace

std::unique_ptr<nn::Model> build(const ModelSizes& sizes, nn::AttentionBackend backend) {
  return common::build_with(std::make_unique<Attention, nn::Module&, const common::BlockSettings&>,
                            sizes, backend);
}

}  // namespace meshtrain::models::qwen3
