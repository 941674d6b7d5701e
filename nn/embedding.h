#pragma once

#include "nn/tape.h"
#include "nn/token_exchange.h"

namespace meshtrain::nn {

/// The token embedding. It looks up the tape's tokens, and returns [tokens, dim].
class Embedding final : public Module {
 public:
  struct Strategy {
    ExchangeSlot output;   ///< reduce-scatters the lookups; ids of other ranks give zeros
    int64_t first_id = 0;  ///< where this rank's part of the vocabulary starts
  };

  Embedding(Module& parent, std::string_view name, int64_t vocab_size, int64_t dim, Init init);

  at::Tensor forward(Tape& tape);

  [[nodiscard]] Parameter& weight() const { return *weight_; }
  void set_strategy(Strategy strategy) { strategy_ = std::move(strategy); }

 private:
  Parameter* weight_;
  Strategy strategy_;
};

}  // namespace meshtrain::nn
