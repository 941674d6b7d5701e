#pragma once

#include <span>

#include "data/batch.h"
#include "kernels/fixed_order.h"
#include "parallel/pipeline/pipeline.h"
#include "report/axes.h"
#include "report/stats.h"

namespace meshtrain::trainer {

/// The cross-entropy of some samples, summed over all ranks.
struct LossSum {
  [[nodiscard]] double mean() const {
    return loss / static_cast<double>(std::max<int64_t>(targets, 1));
  }

  double loss = 0;
  int64_t targets = 0;  ///< Masked targets do not count.
};

/// One rank's parts of the sums of a step, and what that rank has sent in it.
struct LocalSums {
  report::Stats::Totals totals;
  nn::LossTerms terms;
  report::BytesByAxis bytes_sent{};
};

/// Follows the losses of single tokens, on the ranks that have them. This one ignores them.
class LossTally {
 public:
  LossTally() = default;
  LossTally(const LossTally&) = delete;
  LossTally& operator=(const LossTally&) = delete;
  virtual ~LossTally() = default;

  /// Gives an accumulation step's micro-batches the tensors that the head writes the losses to.
  virtual void prepare(std::span<nn::MicroBatch> /*batches*/) const {}
  /// Gets the micro-batches of each accumulation step in turn, after they have run.
  virtual void add(std::span<const nn::MicroBatch> /*batches*/) {}
};

/// Returns the index of each of the batch's sources, by the name of the statistic for its loss.
std::map<std::string, int64_t> source_loss_fields(const data::Batch& batch);

/// A rank's passes over a batch, which a Summation turns into totals.
class Accumulator {
 public:
  Accumulator() = default;
  Accumulator(const Accumulator&) = delete;
  Accumulator& operator=(const Accumulator&) = delete;
  virtual ~Accumulator() = default;

  virtual LocalSums accumulate_gradients(const data::Batch& batch, nn::Probe* probe,
                                         LossTally& tally) = 0;
  virtual LossSum accumulate_losses(const data::Batch& batch, LossSum so_far, LossTally& tally) = 0;
  /// Returns the gradient shards that this rank counts for the norm over the model.
  [[nodiscard]] virtual std::vector<at::Tensor> counted_gradients() const = 0;
  [[nodiscard]] virtual nn::Model& model() const = 0;
  [[nodiscard]] virtual parallel::ShardedModel& sharded() = 0;
  /// Returns a group of all ranks that works on the model's device.
  [[nodiscard]] virtual const parallel::Group& world_group() const = 0;
  /// Returns a float64 scalar on the device.
  [[nodiscard]] virtual at::Tensor zero() const = 0;
};

/// The order in which losses, gradients and their norm are summed. This one takes the order that is
/// fastest on the mesh, and trainer/bitwise.h has one that is the same on every mesh.
class Summation {
 public:
  Summation() = default;
  Summation(const Summation&) = delete;
  Summation& operator=(const Summation&) = delete;
  virtual ~Summation() = default;

  /// The kernels follow this summation for as long as the result lives.
  [[nodiscard]] virtual kernels::FixedOrder kernel_order() const;
  /// Computes the gradients, and adds the loss of each of the batch's sources to `stats`.
  virtual LocalSums step(Accumulator& model, const data::Batch& batch, nn::Probe* probe,
                         report::Stats& stats) const;
  virtual LossSum evaluate(Accumulator& model, const data::Batch& batch, LossSum so_far) const;
};

const Summation& fastest_summation();

}  // namespace meshtrain::trainer
