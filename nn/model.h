#pragma once

#include <memory>
#include <vector>

#include "nn/module.h"

namespace meshtrain::nn {

class Tape;

/// What is gathered, run, recomputed and placed on a pipeline stage as one.
class Unit : public Module {
 public:
  using Module::Module;

  /// `stream` is the residual stream, [tokens, width]. It is undefined for the first unit, and so
  /// is the result of the last, unless it returns logits.
  virtual at::Tensor forward(Tape& tape, const at::Tensor& stream) = 0;
  /// Forward and backward, without recomputation.
  [[nodiscard]] virtual int64_t flops_per_token(int64_t seq_len) const = 0;
  /// False spares the unit its gather in backward.
  [[nodiscard]] virtual bool backward_reads_weights() const { return true; }
};

/// A list of units: the embedding, the blocks, and the head. Building one allocates no weights.
class Model final : public Module {
 public:
  explicit Model(int64_t stream_width) : stream_width_(stream_width) {}

  template <class UnitType, class... Arguments>
  UnitType& add_unit(Arguments&&... arguments) {
    auto unit = std::make_unique<UnitType>(*this, std::forward<Arguments>(arguments)...);
    UnitType& added = *unit;
    units_.push_back(std::move(unit));
    return added;
  }

  [[nodiscard]] int unit_count() const { return static_cast<int>(units_.size()); }
  [[nodiscard]] Unit& unit(int index) const { return *units_.at(index); }
  [[nodiscard]] int64_t stream_width() const { return stream_width_; }
  [[nodiscard]] int64_t parameter_count() const;
  [[nodiscard]] int64_t flops_per_token(int64_t seq_len) const;

 private:
  int64_t stream_width_;
  std::vector<std::unique_ptr<Unit>> units_;
};

/// Six for each element of the module's parameters.
int64_t weight_flops_per_token(const Module& module);

}  // namespace meshtrain::nn
