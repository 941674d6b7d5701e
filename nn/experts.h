#pragma once

#include <memory>
#include <optional>

#include "nn/expert_exchange.h"
#include "nn/gated_activation.h"
#include "nn/projection.h"
#include "nn/router.h"
#include "nn/token_exchange.h"

namespace meshtrain::nn {

/// A stack of gated feed-forwards, of which each token takes its chosen ones. None is dropped.
class Experts final : public Module {
 public:
  struct Strategy {
    /// Null if this rank has all experts.
    std::shared_ptr<const ExpertExchange> ranks;
    /// Where each expert's hidden features are split too: it all-gathers the tokens, and
    /// reduce-scatters the results.
    ExchangeSlot tokens;
    /// Of the ranks that split the hidden features, only one adds the bias of `w2`.
    bool adds_output_bias = true;
  };
  /// The biases of the three projections, as [experts, width].
  struct Biases {
    Parameter* w1;
    Parameter* w3;
    Parameter* w2;
  };

  /// `output_init` is for `w3` and `w2`.
  Experts(Module& parent, std::string_view name, const RoutingRule& rule, int64_t dim,
          int64_t hidden, Init init, Init output_init);

  void set_activation(Activation activation) { activation_ = activation; }
  /// Gives each expert's projections biases. Call it before the plan is applied.
  void add_biases();

  /// Returns `base()` plus the weighted sum of each token's experts. `base` runs while the tokens
  /// travel, and its backward while their gradients travel back. A block that ends in this call
  /// skips the last GEMM and the combine when it is recomputed.
  at::Tensor forward(Tape& tape, const at::Tensor& x, const Routing& routing,
                     c10::function_ref<at::Tensor()> base);

  /// The weights of the gate and up projections are [experts, hidden, dim].
  [[nodiscard]] ProjectionSlot& w1() { return w1_; }
  [[nodiscard]] ProjectionSlot& w3() { return w3_; }
  /// The weight of the down projection is [experts, dim, hidden].
  [[nodiscard]] ProjectionSlot& w2() { return w2_; }
  [[nodiscard]] const std::optional<Biases>& biases() const { return biases_; }
  void set_strategy(Strategy strategy) { strategy_ = std::move(strategy); }

 private:
  struct Pass;

  LeafResult dispatch(const std::shared_ptr<Pass>& pass, const Tensors& inputs,
                      const at::Tensor& choices) const;
  LeafResult compute_and_combine(Tape& tape, const std::shared_ptr<Pass>& pass,
                                 const at::Tensor& base) const;
  void backward(Tape& tape, Pass& pass, const at::Tensor& grad) const;
  /// Returns the bias of `w2` if this rank adds it, and else null.
  [[nodiscard]] Parameter* output_bias() const {
    return biases_ && strategy_.adds_output_bias ? biases_->w2 : nullptr;
  }

  ProjectionSlot w1_;
  ProjectionSlot w3_;
  ProjectionSlot w2_;
  std::optional<Biases> biases_;
  Activation activation_;
  Strategy strategy_;
};

}  // namespace meshtrain::nn
