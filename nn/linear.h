#pragma once

#include <optional>
#include <vector>

#include "nn/ordered_sums.h"
#include "nn/tape.h"
#include "nn/token_exchange.h"
#include "nn/weight_gemm.h"

namespace meshtrain::nn {

/// A linear layer: `x W^T`, for `x` of [tokens, in_features], plus a bias if it is given one.
class Linear final : public Module {
 public:
  struct Rows {
    int64_t first;
    int64_t count;
  };
  /// What tensor parallelism changes. A style of the plan sets it.
  struct Strategy {
    ExchangeSlot input;        ///< all-gathers the input
    ExchangeSlot output;       ///< reduce-scatters the output
    std::optional<Rows> rows;  ///< the only rows of the weight that this rank uses
    // In the bitwise mode, those of the dimension that is split.
    Pieces in_pieces{};
    Pieces out_pieces{};
  };

  Linear(Module& parent, std::string_view name, int64_t in_features, int64_t out_features,
         Init init);

  /// Adds `residual` if it is defined. A block that ends in this call skips it when recomputed.
  at::Tensor forward(Tape& tape, const at::Tensor& x, const at::Tensor& residual = {});
  /// One result per layer, from one all-gather. Layers that were declared one after the other also
  /// share one GEMM.
  static Tensors forward_together(Tape& tape, const at::Tensor& x,
                                  const std::vector<Linear*>& layers);

  [[nodiscard]] Parameter& weight() const { return *weight_; }
  /// Null if it has none.
  [[nodiscard]] Parameter* bias() const { return bias_; }
  /// The parent module declares the bias, of [out_features]. Declared here, it would lie between
  /// the weights of layers that run together, and split their GEMM.
  void set_bias(Parameter& bias) { bias_ = &bias; }
  [[nodiscard]] const Strategy& strategy() const { return strategy_; }
  void set_strategy(Strategy strategy) { strategy_ = std::move(strategy); }
  [[nodiscard]] const GemmSlot& gemm() const { return gemm_; }
  void set_gemm(std::shared_ptr<const WeightGemm> gemm) { gemm_ = GemmSlot(std::move(gemm)); }

 private:
  Parameter* weight_;
  Parameter* bias_ = nullptr;
  Strategy strategy_;
  GemmSlot gemm_;
};

}  // namespace meshtrain::nn
