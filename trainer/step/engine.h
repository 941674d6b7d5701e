#pragma once

#include <cstdint>
#include <memory>

#include "parallel/pipeline/pipeline.h"
#include "trainer/step/axes.h"
#include "trainer/step/batches.h"
#include "trainer/setup/layout.h"
#include "trainer/optimizer.h"

namespace meshtrain::trainer {

/// The same on every rank.
struct StepTotals {
  double loss = 0;
  double grad_norm = 0;
  // The largest of any rank.
  double memory_bytes = 0;
  double data_seconds = 0;
  double communication_seconds = 0;
  int stop_signal = 0;
  BytesByAxis bytes_sent{};          ///< the most of any pipeline stage's first rank
  std::vector<double> busy_seconds;  ///< each rank's forward and backward, without its waits
};

struct NamedNorm {
  std::string name;
  double norm;
};

enum class StateParts : uint8_t { kModel, kModelAndOptimizer };
/// A weight that is tied across pipeline ranks is loaded by both, and saved by the first.
enum class StateUse : uint8_t { kLoad, kSave };

/// Where weights stand in a state dict, and so in a checkpoint.
constexpr const char* kModelPrefix = "model/";

/// A rank's part of the model and the optimizer, and the arithmetic of a step. All ranks make the
/// same calls.
class Engine {
 public:
  /// `config` is resolved. The weights hold nothing until they are initialised or loaded.
  Engine(const Config& config, parallel::World& world, const at::TensorOptions& compute);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() = default;

  [[nodiscard]] const nn::Model& model() const { return *model_; }
  [[nodiscard]] parallel::ShardedModel& sharded() { return sharded_; }
  [[nodiscard]] parallel::StateDict state_dict(StateParts parts, StateUse use) const;
  [[nodiscard]] const Batches& step_batches() const { return batches_; }
  [[nodiscard]] int64_t tokens_per_step() const { return batches_.tokens(); }

  /// Leaves each gradient as the sum over the step's tokens. `stop_signal` is asked at the end, and
  /// rides along with the loss so that all ranks stop at the same step.
  StepTotals compute_gradients(const ReadSample& read,
                               const std::function<int()>& stop_signal = {});
  /// Averages, clips and applies the gradients.
  void update(int64_t step, const StepTotals& totals);
  /// The mean loss. It changes nothing.
  double evaluate(const Batches& batches, const ReadSample& read);

  /// Of each parameter's summed gradient, in the model's order.
  [[nodiscard]] std::vector<NamedNorm> gradient_norms() const;
  [[nodiscard]] std::optional<std::string> first_non_finite_weight() const;

 private:
  using Measure = std::function<double(const parallel::ShardedParameter&)>;
  /// For each of the model's parameters, the sum of `measure` over its shards.
  [[nodiscard]] std::vector<double> sum_over_shards(const Measure& measure) const;
  [[nodiscard]] bool counts_here(const parallel::ShardedParameter& sharded) const;
  [[nodiscard]] c10::Device device() const { return sharded_.compute().device(); }
  [[nodiscard]] at::Tensor own_sum_of_squares() const;
  [[nodiscard]] at::Tensor own_share_of(const at::Tensor& loss) const;

  Config config_;
  parallel::World* world_;
  parallel::DeviceMesh mesh_;
  std::unique_ptr<nn::Model> model_;
  parallel::PipelinePlan plan_;
  parallel::ShardedModel sharded_;
  Batches batches_;
  parallel::Pipeline pipeline_;
  Optimizer optimizer_;
  parallel::Group everyone_;
};

}  // namespace meshtrain::trainer
