#pragma once

#include <optional>
#include <vector>

#include "nn/tape.h"
#include "nn/token_exchange.h"

namespace meshtrain::nn {

/// `x W^T`, for rows `x` of [tokens, in_features].
class Linear final : public Module {
 public:
  struct Rows {
    int64_t first;
    int64_t count;
  };
  struct Strategy {
    ExchangeSlot input;        ///< gathers the input
    ExchangeSlot output;       ///< sums the output
    std::optional<Rows> rows;  ///< the only rows of the weight that this rank uses
  };

  Linear(Module& parent, std::string_view name, int64_t in_features, int64_t out_features,
         Init init);

  /// Adds `residual` if it is defined. A block that ends in this call skips it when recomputed.
  at::Tensor forward(Tape& tape, const at::Tensor& x, const at::Tensor& residual = {});
  /// One result per layer, from one gather. Layers that were declared one after the other also
  /// share one product.
  static Tensors forward_together(Tape& tape, const at::Tensor& x,
                                  const std::vector<Linear*>& layers);

  [[nodiscard]] Parameter& weight() const { return *weight_; }
  [[nodiscard]] const Strategy& strategy() const { return strategy_; }
  void set_strategy(Strategy strategy) { strategy_ = std::move(strategy); }

 private:
  Parameter* weight_;
  Strategy strategy_;
};

}  // namespace meshtrain::nn
