#pragma once

#include <cstdint>
#include <memory>

#include "nn/delta_heads.h"
#include "nn/state_relay.h"
#include "nn/tape.h"
#include "nn/token_mixer.h"

namespace meshtrain::nn {

/// Gated DeltaNet (Yang et al. 2025) between its projections: a short causal convolution, the gated
/// delta rule, and a gated RMSNorm of each head. The first two start afresh at each document.
class DeltaCore final : public TokenMixer {
 public:
  DeltaCore(Module& parent, std::string_view name, DeltaHeads heads, int64_t taps, double norm_eps);

  /// `projected` has the queries, the keys, the values, the norm's gate, and the logits of beta and
  /// of the decay, each with a row for each token. The result is as wide as the values.
  at::Tensor forward(Tape& tape, const Tensors& projected);

  [[nodiscard]] Support support() const override;
  /// Returns the full layer's heads, before tensor parallelism shards them.
  [[nodiscard]] const DeltaHeads& heads() const { return heads_; }
  /// Returns the FLOPs of the recurrence, which do not depend on the length.
  [[nodiscard]] int64_t flops_per_token() const;
  /// This rank has only these heads of keys, which may be none, with their value heads.
  void set_key_heads(Range heads) { key_heads_ = heads; }
  void set_relay(std::shared_ptr<const StateRelay> relay) { relay_ = std::move(relay); }

 private:
  class Pass;

  [[nodiscard]] DeltaHeads local_heads() const;
  [[nodiscard]] Range value_heads() const;
  /// Returns this rank's channels of the convolution: its queries', its keys' and its values'.
  [[nodiscard]] std::vector<Range> channels() const;
  LeafResult run(Tape& tape, const Tensors& inputs);

  DeltaHeads heads_;
  double norm_eps_;
  Range key_heads_;
  Parameter* taps_;
  Parameter* norm_weight_;
  Parameter* a_log_;
  Parameter* dt_bias_;
  std::shared_ptr<const StateRelay> relay_ = std::make_shared<StateRelay>();
};

}  // namespace meshtrain::nn
