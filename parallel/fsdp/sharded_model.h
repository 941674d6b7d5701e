#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "nn/tape.h"
#include "parallel/dtensor/state_dict.h"
#include "parallel/fsdp/param_group.h"

namespace meshtrain::parallel {

/// When a unit's gathered weights are freed.
enum class Reshard : uint8_t {
  kAlways,   ///< after each forward and each backward
  kDefault,  ///< likewise, but not between the forward and backward of the last two units
  kNever,    ///< only when the optimizer changes them
};

/// What follows a unit's weight gradients.
enum class Reduce : uint8_t {
  kLater,              ///< nothing: they stay whole, and the next micro-batch adds to them
  kShards,             ///< their reduce-scatter
  kShardsAndReplicas,  ///< the step's last reduce-scatter, and then the sum across replicas
};

/// Consecutive units of a model.
struct UnitRange {
  int begin;
  int end;

  bool operator==(const UnitRange&) const = default;
};

struct FsdpOptions {
  at::TensorOptions compute = at::kFloat;
  Reshard reshard = Reshard::kDefault;
  bool prefetch = true;
  /// By block, counted from 0. The embedding and the head keep everything.
  std::function<nn::Keep(int)> keep = [](int) { return nn::Keep::kEverything; };
};

/// A rank's shards of some units, and the executor that runs them: for each unit it gathers,
/// prefetches the next, runs, releases, and reduces the gradients behind the next unit's backward.
class ShardedModel {
 public:
  /// `data_mesh` is as in DataParallel. `stages` are the units that this rank holds.
  ShardedModel(nn::Model& model, const Layouts& layouts, World& world, const DeviceMesh& data_mesh,
               const std::vector<UnitRange>& stages, FsdpOptions options);

  [[nodiscard]] const std::vector<ShardedParameter>& parameters() const { return parameters_; }
  [[nodiscard]] StateDict state_dict() const;
  [[nodiscard]] const at::TensorOptions& compute() const { return options_.compute; }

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
  struct UnitGroups {
    std::vector<ParamGroup*> used;
    /// Those that no earlier unit uses. Their gradients are complete after this unit's backward.
    std::vector<ParamGroup*> completed;
  };

  [[nodiscard]] Trace::Span span(const char* work, int unit) const;
  void gather(int unit, int next_unit);
  void release_after_forward(int unit, UnitRange units, const nn::Tape& tape);
  at::Tensor backward_unit(int unit, UnitRange units, nn::Tape& tape, const at::Tensor& grad,
                           nn::WeightGradients when);
  void open_gradients(int unit);
  void reduce_gradients(int unit, Reduce reduce);
  void sum_partial_gradients();

  nn::Model* model_;
  FsdpOptions options_;
  Trace trace_;
  Group tensor_group_;
  std::vector<std::unique_ptr<ParamGroup>> groups_;
  std::map<int, UnitGroups> units_;
  std::vector<ShardedParameter> parameters_;
  ParamGroup* reducing_ = nullptr;
};

}  // namespace meshtrain::parallel
