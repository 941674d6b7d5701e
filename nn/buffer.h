#pragma once

#include <functional>

#include "nn/variable.h"

namespace meshtrain::nn {

/// A float32 tensor that is saved but not trained, such as a running mean or a router's bias. Every
/// rank of its pipeline stage holds all of it.
///
/// Forward only reads it, since forward may run twice and sees only some of the tokens. To change
/// it, add statistics with `Tape::accumulate`, and give it an update rule.
class Buffer final : public Variable {
 public:
  /// Changes `value` in place, once after each optimizer step. `sum` (float64) is all that was
  /// accumulated in the step, over all micro-batches and ranks, and the step had `tokens` tokens.
  using Update =
      std::function<void(const at::Tensor& value, const at::Tensor& sum, int64_t tokens)>;

  Buffer(std::string name, std::vector<int64_t> shape, Init init, Update rule)
      : Variable(std::move(name), std::move(shape), init), update_(std::move(rule)) {}

  /// Empty for a constant.
  [[nodiscard]] const Update& update() const { return update_; }
  /// Where this rank's statistics add up. Undefined unless a trainer has lent it.
  [[nodiscard]] const at::Tensor& statistics() const { return statistics_; }
  void lend_statistics(at::Tensor sum) { statistics_ = std::move(sum); }

 private:
  Update update_;
  at::Tensor statistics_;
};

}  // namespace meshtrain::nn
