#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "parallel/dtensor/state_dict.h"
#include "parallel/fsdp/param_group.h"

namespace meshtrain::parallel {

/// A rank's shards of some units, which it runs in FSDP's order.
class ShardedModel {
 public:
  /// `data_mesh` is as in DataParallel. `stages` are the units that this rank holds.
  ShardedModel(nn::Model& model, const Layouts& layouts, World& world, const DeviceMesh& data_mesh,
               const std::vector<UnitRange>& stages, const FsdpOptions& options);

  [[nodiscard]] const std::vector<ShardedParameter>& parameters() const { return parameters_; }
  [[nodiscard]] StateDict state_dict() const;
  [[nodiscard]] const at::TensorOptions& compute() const { return order_.options().compute; }

  void initialize(int64_t seed);
  /// Takes over values that are already distributed, in the layouts that the plan gave them.
  void adopt(const StateDict& values);
  /// After writing to the state dict.
  void weights_loaded();
  /// After the optimizer has written both the weights and their compute copies.
  void weights_stepped();

  void clear_gradients();
  at::Tensor forward(UnitRange units, nn::Tape& tape, at::Tensor stream);
  /// Input and weight gradients together.
  at::Tensor backward(UnitRange units, nn::Tape& tape, at::Tensor grad, Reduce reduce);
  /// The same in two parts. The second needs no weights.
  at::Tensor backward_inputs(UnitRange units, nn::Tape& tape, at::Tensor grad);
  void backward_weights(UnitRange units, nn::Tape& tape, Reduce reduce);
  /// After the step's last backward. Each gradient is then the sum over all tokens of the step.
  void finish_gradients();

 private:
  [[nodiscard]] Trace::Span span(const char* work, int unit) const;
  at::Tensor backward_unit(int unit, nn::Tape& tape, const at::Tensor& grad,
                           nn::WeightGradients when);
  void sum_partial_gradients();

  nn::Model* model_;
  Trace trace_;
  Group tensor_group_;
  std::vector<std::unique_ptr<ParamGroup>> groups_;
  std::vector<ShardedParameter> parameters_;
  UnitOrder order_;  // last, since it has the groups made
};

}  // namespace meshtrain::parallel
