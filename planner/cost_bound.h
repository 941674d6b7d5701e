#pragma once

#include <array>
#include <optional>
#include <vector>

#include "job/layout.h"
#include "planner/machine.h"
#include "planner/rank_replay.h"

// An Estimate takes tens of milliseconds, and a search has some hundred thousand candidates. A
// CostBound takes a microsecond. It adds up the same costs in closed form, and errs on the side of
// speed and of fitting, so that the search can take the candidates in its order and stop early.
namespace meshtrain::planner {

/// What one sample costs in a unit, on one rank of a tensor- and context-parallel group.
struct SampleCost {
  std::array<UnitCost, 3> by_keep;  ///< indexed by nn::Keep
  double elements = 0;              ///< of its weights on this rank, without the experts
  double expert_elements = 0;       ///< of all its experts
  double trained_share = 1;         ///< of those elements
  double bytes_each = 0;            ///< of weights and optimizer state, for each element
  double routed_bytes = 0;          ///< of the tokens that it dispatches to experts
  double stream_bytes = 0;
  double matrix_flops = 0;  ///< the optimizer's work on whole matrices
};

/// Returns the cost of each unit. `spec` has a local batch of one.
std::vector<SampleCost> sample_costs(const job::StepSpec& spec, c10::ScalarType dtype,
                                     UnitCode code);

/// How a rank's samples go through a step.
struct BatchSplit {
  int64_t accumulation_steps;
  int64_t micro_batches;  ///< in an accumulation step
  int64_t micro_batch;
};

/// Bounds the time and the memory of one layout, schedule and kind of activation checkpointing.
class CostBound {
 public:
  /// Of `pipeline`, only the stages and their ranks count.
  CostBound(const std::vector<SampleCost>& costs, const parallel::PipelinePlan& pipeline,
            parallel::ScheduleKind schedule, const parallel::FsdpOptions& fsdp,
            const job::Layout& layout, const Machine& machine);

  /// What a step takes at the least.
  struct Bound {
    double seconds = 0;
    double share_of_memory = 0;
  };
  /// Returns nothing if the batch cannot fit.
  [[nodiscard]] std::optional<Bound> bound(const BatchSplit& batch) const;

 private:
  struct Rank {
    RankStep of_sample;
    std::vector<std::pair<int, double>> kept_by_stage;  ///< a sample's activations
    double transient_bytes = 0;
    double gathered = 0;    ///< elements, of weights that are sharded
    double received = 0;    ///< those of them that other ranks hold
    double regathered = 0;  ///< those of `received` that backward gathers again
    double trained_received = 0;
    double trained_gathered = 0;
    double trained_local = 0;
    double copied = 0;
    double state_bytes = 0;
    int units = 0;
  };

  void add_unit(Rank& rank, const SampleCost& sample, nn::Keep keep, bool is_regathered) const;
  [[nodiscard]] double bubble(int64_t micro_batches) const;
  [[nodiscard]] double least_bytes(int index, const BatchSplit& batch) const;
  [[nodiscard]] RankStep step_of(const Rank& rank, const BatchSplit& batch) const;

  std::vector<Rank> ranks_;
  parallel::ScheduleKind schedule_;
  int stages_;
  parallel::Reshard reshard_;
  job::Layout layout_;
  const Machine* machine_;
  double value_bytes_;
};

}  // namespace meshtrain::planner
