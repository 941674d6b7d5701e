#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <vector>

#include "parallel/dtensor/state_dict.h"
#include "parallel/fsdp/param_group.h"

namespace meshtrain::parallel {

class ReplicatedBuffers;

/// FSDP: a rank's shards of the units that it holds, and their forward and backward.
class ShardedModel {
 public:
  /// `data_mesh` is as in DataParallel. `stages` are the units that this rank holds.
  ShardedModel(nn::Model& model, const Layouts& layouts, World& world, const DeviceMesh& data_mesh,
               const std::vector<UnitRange>& stages, const FsdpOptions& options);

  [[nodiscard]] const std::vector<ShardedParameter>& parameters() const { return parameters_; }
  /// The weights and the buffers, by name.
  [[nodiscard]] StateDict state_dict() const;
  [[nodiscard]] const at::TensorOptions& compute() const { return order_.options().compute; }

  void initialize(int64_t seed);
  /// Takes over values that are already distributed, in the layouts that the plan gave them.
  void adopt(const StateDict& values);
  /// Call it after writing to the state dict.
  void weights_loaded();
  /// Call it after the optimizer has written both the weights and their compute copies.
  void weights_stepped();

  /// Starts a step. Call it before forward, since the head computes its weight gradient there.
  void clear_gradients();
  at::Tensor forward(UnitRange units, nn::Tape& tape, at::Tensor stream);
  /// Input and weight gradients together.
  at::Tensor backward(UnitRange units, nn::Tape& tape, at::Tensor grad, Reduce reduce);
  /// Backward in two parts, of which `backward_weights` needs no gathered weights.
  at::Tensor backward_inputs(UnitRange units, nn::Tape& tape, at::Tensor grad);
  void backward_weights(UnitRange units, nn::Tape& tape, Reduce reduce);
  /// Call it after the step's last backward. Each gradient is then the sum over the step's tokens.
  void finish_gradients();
  /// If the gradients are fixed-point sums, call this last, when each format has the largest
  /// term of any rank.
  void round_gradients();
  /// All-reduces the buffers' statistics, for a caller that reads them before `update_buffers`.
  void sum_statistics();
  /// Applies the buffers' update rules, after a step of that many tokens.
  void update_buffers(int64_t tokens);

 private:
  /// The gradient shards that are all-reduced over one tensor-parallel mesh.
  struct PartialGradients {
    DeviceMesh mesh;
    Group group;
    std::vector<at::Tensor> shards;
  };

  at::Tensor backward_unit(int unit, nn::Tape& tape, const at::Tensor& grad,
                           nn::WeightGradients when);
  void begin_backward(UnitRange units, const nn::Tape& tape);
  void connect_partial_gradients(const Layouts& layouts, World& world);
  void sum_partial_gradients();

  nn::Model* model_;
  std::vector<std::unique_ptr<ParamGroup>> groups_;
  std::vector<ShardedParameter> parameters_;
  std::vector<PartialGradients> partial_;
  std::shared_ptr<ReplicatedBuffers> buffers_;
  std::set<const nn::Tape*> past_the_head_;  ///< since the gradients were cleared
  UnitOrder order_;                          // last, since its constructor fills `groups_`
};

}  // namespace meshtrain::parallel
