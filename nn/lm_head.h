#pragma once

#include <functional>

#include "nn/tape.h"
#include "nn/token_exchange.h"

namespace meshtrain::nn {

/// The output projection with its cross-entropy. It works through the tokens in chunks and takes
/// each chunk's gradients at once, so the full logits never exist.
class LmHead final : public Module {
 public:
  struct Strategy {
    ExchangeSlot input;
    int64_t first_id = 0;  ///< of the rows that this rank holds
    /// From this rank's logits and the targets to `cross_entropy_statistics` of the whole rows.
    std::function<at::Tensor(const at::Tensor&, const at::Tensor&)> statistics;
    /// From this rank's logits to those of the whole vocabulary.
    std::function<at::Tensor(const at::Tensor&)> gather_logits;
    int64_t widest_part = 0;  ///< the most rows that any rank holds, so that all chunk alike
  };

  LmHead(Module& parent, std::string_view name, int64_t dim, int64_t vocab_size, Init init);
  LmHead(Module& parent, std::string_view name, Parameter& tied_weight);

  /// Puts the loss on the tape and returns nothing. Without targets it returns float32 logits.
  at::Tensor forward(Tape& tape, const at::Tensor& hidden);

  [[nodiscard]] Parameter& weight() const { return *weight_; }
  void set_strategy(Strategy strategy) { strategy_ = std::move(strategy); }

 private:
  [[nodiscard]] at::Tensor logits_of(const at::Tensor& rows, at::ScalarType dtype) const;

  Parameter* weight_;
  Strategy strategy_;
};

}  // namespace meshtrain::nn
