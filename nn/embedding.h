#pragma once

#include "nn/tape.h"
#include "nn/token_exchange.h"

namespace meshtrain::nn {

/// Looks up the tape's tokens, as [tokens, dim].
class Embedding final : public Module {
 public:
  struct Strategy {
    ExchangeSlot output;   ///< sums the ranks' lookups, in which others' ids give zeros
    int64_t first_id = 0;  ///< of the rows that this rank holds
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
