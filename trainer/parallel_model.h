#pragma once

#include <functional>
#include <memory>

#include "data/batch.h"
#include "job/step_spec.h"
#include "parallel/pipeline/pipeline.h"
#include "report/stats.h"
#include "trainer/summation.h"
#include "trainer/transforms.h"

namespace meshtrain::trainer {

/// A weight that is tied across pipeline ranks is loaded by both, and saved by the first.
enum class StateUse : uint8_t { kLoad, kSave };

/// Adds a module's statistics to those of a step, after backward and before they are reduced.
using Meter = std::function<void(report::Stats&)>;

/// What a step is told beside its batch.
struct StepOptions {
  nn::Probe* probe = nullptr;
};

/// A rank's part of a model, on every axis of the mesh. All ranks make the same calls.
class ParallelModel final : public Accumulator {
 public:
  /// The weights hold nothing until `sharded()` initialises them or they are loaded.
  ParallelModel(const job::StepSpec& spec, parallel::World& world, const at::TensorOptions& compute,
                const std::vector<Transform>& transforms = built_in_transforms());

  void add_meter(Meter meter) { meters_.push_back(std::move(meter)); }

  /// Leaves each gradient as the sum over the step's targets. It changes no weight and no buffer,
  /// so a step can be run again.
  report::Stats forward_backward(const data::Batch& batch, const StepOptions& options = {});
  /// Runs forward only, and returns `so_far` with the batch's losses added.
  LossSum evaluate(const data::Batch& batch, LossSum so_far = {});
  /// Runs micro-batches forward, for their `token_losses`. All ranks give the same number.
  void forward(const std::vector<nn::MicroBatch>& batches);

  LocalSums accumulate_gradients(const data::Batch& batch, nn::Probe* probe,
                                 LossTally& tally) override;
  LossSum accumulate_losses(const data::Batch& batch, LossSum so_far, LossTally& tally) override;
  [[nodiscard]] std::vector<at::Tensor> counted_gradients() const override;

  [[nodiscard]] const job::StepSpec& spec() const { return spec_; }
  [[nodiscard]] parallel::World& world() const { return *world_; }
  [[nodiscard]] const parallel::Group& world_group() const override { return world_group_; }
  [[nodiscard]] nn::Model& model() const override { return *model_; }
  [[nodiscard]] parallel::ShardedModel& sharded() override { return sharded_; }
  [[nodiscard]] const parallel::ShardedModel& sharded() const { return sharded_; }
  [[nodiscard]] const parallel::Pipeline& pipeline() const { return pipeline_; }
  [[nodiscard]] const Summation& summation() const { return *summation_; }
  [[nodiscard]] c10::Device device() const { return sharded_.compute().device(); }
  /// Returns this rank's shards of the weights and buffers, by their names in a checkpoint.
  [[nodiscard]] parallel::StateDict state_dict(StateUse use) const;

  /// Of the ranks that run the same tokens, this is true on one, which has their losses.
  [[nodiscard]] bool has_losses() const;
  /// Of the ranks that hold the same shard, this is true on one, so that a norm counts it once.
  [[nodiscard]] bool counts_here(const parallel::ShardedParameter& sharded) const;
  [[nodiscard]] std::vector<double> sum_over_ranks(std::vector<double> local) const;
  [[nodiscard]] at::Tensor zero() const override;

 private:
  [[nodiscard]] int index_on(const std::vector<std::string>& axes) const;
  [[nodiscard]] std::vector<nn::MicroBatch> cut(const data::Batch& batch, int64_t accumulation_step,
                                                const LossTally& tally) const;
  [[nodiscard]] at::Tensor share_of_loss(const at::Tensor& loss) const;
  [[nodiscard]] double share_of_targets(const std::vector<nn::MicroBatch>& batches) const;
  void add_traffic(const LocalSums& sums, report::Stats& stats) const;

  job::StepSpec spec_;
  parallel::World* world_;
  parallel::DeviceMesh mesh_;
  std::unique_ptr<nn::Model> model_;
  parallel::Layouts layouts_;
  parallel::ShardedModel sharded_;
  parallel::Pipeline pipeline_;
  parallel::Group world_group_;
  const Summation* summation_;
  std::set<std::string> loss_terms_;
  std::vector<Meter> meters_;
};

}  // namespace meshtrain::trainer
