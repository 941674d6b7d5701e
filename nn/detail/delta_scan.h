#pragma once

#include <memory>

#include "kernels/causal_conv.h"
#include "kernels/delta_rule.h"
#include "nn/autograd.h"
#include "nn/delta_heads.h"
#include "nn/state_relay.h"

namespace meshtrain::nn {

/// The part of Gated DeltaNet that goes along the tokens: the convolution and the delta rule, over
/// the stretches of a sample that a rank holds.
class DeltaScan {
 public:
  /// All that later tokens need of those so far. Both are undefined before the first token.
  struct Memory {
    at::Tensor tail;   ///< as in ConvInputs
    at::Tensor state;  ///< of the delta rule
  };
  struct Gradients {
    at::Tensor taps;
    kernels::DeltaGates gates;
  };

  /// `conv` has the queries, keys and values of all stretches side by side, and no tail.
  DeltaScan(DeltaHeads heads, std::shared_ptr<const StateRelay> relay, kernels::ConvInputs conv,
            kernels::DeltaGates gates);

  /// Returns the result as [batch, seq, value_width] and then, if it `keeps`, what backward needs.
  [[nodiscard]] Tensors forward(bool keeps) const;
  /// Returns the result for tokens that follow `memory`, and takes that past them.
  [[nodiscard]] at::Tensor continue_from(Memory& memory) const;

  /// Takes what `forward` has returned, perhaps before a recomputation.
  void keep(const Tensors& results) { kept_.assign(results.begin() + 1, results.end()); }
  /// Overwrites `grad_x`, which is shaped like the convolution's input.
  [[nodiscard]] Gradients backward(const at::Tensor& grad_x, const at::Tensor& grad_out) const;

 private:
  [[nodiscard]] Memory blank_memory() const;
  [[nodiscard]] Tensors run(const Memory& memory, bool keeps) const;
  /// Returns one stretch of a tensor of [batch, seq, ...].
  [[nodiscard]] at::Tensor part(const at::Tensor& tokens, int64_t stretch) const;
  [[nodiscard]] at::Tensor value_heads(const at::Tensor& values) const;
  [[nodiscard]] kernels::ConvInputs conv_of(int64_t stretch, const at::Tensor& tail) const;
  [[nodiscard]] kernels::DeltaTokens tokens_of(int64_t stretch, const at::Tensor& convolved,
                                               const kernels::DeltaGates& gates) const;

  DeltaHeads heads_;
  std::shared_ptr<const StateRelay> relay_;
  kernels::ConvInputs conv_;
  kernels::DeltaGates gates_;
  Tensors
      kept_;  ///< the tails of all stretches, then their convolutions, then their chunks' states
};

}  // namespace meshtrain::nn
