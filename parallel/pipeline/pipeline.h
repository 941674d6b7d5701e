#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "parallel/fsdp/sharded_model.h"
#include "parallel/pipeline/schedule.h"

namespace meshtrain::parallel {

/// A schedule, and the units of each of its stages.
struct PipelinePlan {
  [[nodiscard]] std::vector<UnitRange> stages_of(int pipeline_rank) const;
  [[nodiscard]] Reduce reduce_after(const Action& backward, bool last_pass_of_step) const;
  /// The pipeline ranks that hold each parameter. Only a tied one may have two.
  [[nodiscard]] std::map<std::string, std::set<int>> holders(const nn::Model& model) const;

  Schedule schedule;
  std::vector<UnitRange> stages;
};

/// Sums over micro-batches, as float64 scalars. A rank has only those that its own stages computed.
struct Losses {
  at::Tensor cross_entropy;  ///< zero on ranks without the last stage
  nn::LossTerms terms;
};

/// Runs a rank's part of a pipeline schedule. A run without a pipeline is the case of one stage.
class Pipeline {
 public:
  /// `mesh` has one dimension. Between stages, a micro-batch's tokens are split over
  /// `token_parts` ranks.
  Pipeline(PipelinePlan plan, const nn::Model& model, ShardedModel& sharded, World& world,
           const DeviceMesh& mesh, int token_parts);

  // These take the micro-batches of one pass of the schedule, which is one gradient-accumulation
  // step. `evaluate` returns only the cross-entropy.

  Losses forward_backward(const std::vector<nn::MicroBatch>& batches, bool last_pass_of_step);
  at::Tensor evaluate(const std::vector<nn::MicroBatch>& batches);

  /// Runs the schedule's warm-up, if micro-batches of this shape and probe have not had one. It
  /// leaves no gradients and no gathered weights, so it comes before a step. The ranks of a stage
  /// all call it.
  void warm_up(const nn::MicroBatch& batch, nn::Gradients gradients);

  /// Completes the gradients, those of weights that are tied across ranks included.
  void finish_gradients();
  /// Returns the tied parameters that an earlier rank of the pipeline holds too. That rank's copy
  /// stands for both in the gradient norm and in checkpoints.
  [[nodiscard]] const std::set<const nn::Parameter*>& mirrors() const { return mirrors_; }

 private:
  struct Pass;

  Losses run(const Schedule& schedule, const std::vector<nn::MicroBatch>& batches,
             nn::Gradients gradients, bool last_pass_of_step);
  void compute(const Action& action, Pass& pass, Reduce reduce);
  [[nodiscard]] Pass begin_pass(const std::vector<nn::MicroBatch>& batches,
                                nn::Gradients gradients) const;
  /// A buffer for the activation or gradient that `receive` brings.
  [[nodiscard]] at::Tensor empty_stream(const Action& receive, const nn::MicroBatch& batch) const;
  /// The unit whose output, or the gradient of that, `receive` brings.
  [[nodiscard]] int unit_before(const Action& receive) const;
  [[nodiscard]] Shape stream_shape(const Action& receive, const nn::MicroBatch& batch) const;
  void transfer(const Action& action, Pass& pass);
  void connect_channels(World& world, const std::vector<int>& ranks);
  void connect_tied_weights(const nn::Model& model, World& world, const std::vector<int>& ranks);

  PipelinePlan plan_;
  const nn::Model* model_;
  ShardedModel* sharded_;
  int rank_;
  int token_parts_;
  /// By sender, receiver, and whether it carries gradients. The sender is rank 0 of each.
  std::map<std::tuple<int, int, bool>, Group> channels_;
  std::vector<std::pair<at::Tensor, Group>> tied_gradients_;
  std::set<const nn::Parameter*> mirrors_;
  std::set<std::tuple<std::vector<int64_t>, nn::Gradients, std::optional<nn::Probe::Purpose>>>
      warmed_up_;
};

}  // namespace meshtrain::parallel
