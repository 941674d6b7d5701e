#pragma once

#include <functional>
#include <optional>

#include "nn/loss_term.h"
#include "nn/projection.h"
#include "nn/tape.h"
#include "nn/token_exchange.h"

namespace meshtrain::nn {

/// The output projection, fused with the cross-entropy. It works through the tokens in chunks and
/// computes each chunk's gradients already in forward, so the full logits never exist. A negative
/// target is masked: it adds nothing to the loss or to any gradient.
class LmHead final : public Module {
 public:
  struct Strategy {
    ExchangeSlot input;
    int64_t first_id = 0;  ///< where this rank's part of the vocabulary starts
    /// Maps this rank's logits and the targets to the full rows' `cross_entropy_statistics`.
    std::function<at::Tensor(const at::Tensor&, const at::Tensor&)> statistics;
    /// Maps this rank's logits to those of the full vocabulary.
    std::function<at::Tensor(const at::Tensor&)> gather_logits;
    int64_t widest_part = 0;  ///< the most rows that any rank holds, so that all chunk alike
  };

  LmHead(Module& parent, std::string_view name, int64_t dim, int64_t vocab_size, Init init);
  LmHead(Module& parent, std::string_view name, Parameter& tied_weight);

  /// Puts the loss on the tape and returns nothing. Without targets it returns float32 logits.
  at::Tensor forward(Tape& tape, const at::Tensor& hidden);

  /// Adds `weight` times each target's squared log-sum-exp to the loss that is minimised (Chowdhery
  /// et al. 2022). `field` names it in the metrics.
  void add_z_loss(std::string_view field, double weight) { z_loss_.emplace(*this, field, weight); }

  /// Makes each logit `cap * tanh(logit / cap)`, for the losses and for sampling. 0 is no cap.
  void set_soft_cap(double cap) { soft_cap_ = cap; }

  [[nodiscard]] Parameter& weight() const { return projection_.weight(); }
  [[nodiscard]] ProjectionSlot& projection() { return projection_; }
  void set_strategy(Strategy strategy) { strategy_ = std::move(strategy); }
  void set_gemm(std::shared_ptr<const WeightGemm> gemm) { projection_.set_gemm(std::move(gemm)); }

 private:
  void add_z_loss_of(Tape& tape, const at::Tensor& log_sum_exp, const at::Tensor& masked,
                     int64_t first_token) const;

  ProjectionSlot projection_;
  Strategy strategy_;
  std::optional<LossTerm> z_loss_;
  double soft_cap_ = 0;
};

}  // namespace meshtrain::nn
