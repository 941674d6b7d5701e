#pragma once

#include <set>
#include <string>

#include "nn/tape.h"

namespace meshtrain::nn {

/// An auxiliary loss, such as a z-loss or a balance loss, in any unit. Training minimises the
/// cross-entropy plus each term times its weight, all divided by the step's number of targets.
///
/// The metrics report `loss` as the cross-entropy alone. Beside it they have each term without its
/// weight, added up over the modules of that name.
class LossTerm final : public Module {
 public:
  /// `name` is the field in the metrics. It ends in "_loss".
  LossTerm(Module& parent, std::string_view name, double weight);

  /// `sum` is a scalar: the sum over the tokens that this rank holds. Under tensor parallelism each
  /// rank adds its own part.
  void add(Tape& tape, const at::Tensor& sum) const;

  [[nodiscard]] const std::string& field() const { return field_; }
  [[nodiscard]] double weight() const { return weight_; }
  void set_weight(double weight) { weight_ = weight; }

 private:
  std::string field_;
  double weight_;
};

/// The fields of all the terms in a model.
std::set<std::string> loss_term_fields(Module& model);

}  // namespace meshtrain::nn
