#pragma once

#include <array>
#include <map>

#include "optim/optimizer.h"
#include "parallel/pipeline/pipeline.h"
#include "trainer/planning/unit_cost.h"

namespace meshtrain::trainer {

enum MemoryKind : uint8_t {
  kWeights,
  kGradients,
  kOptimizer,
  kActivations,
  kBuffers,
  kMemoryKinds
};
constexpr std::array<const char*, kMemoryKinds> kMemoryKindNames{
    "weights", "gradients", "optimizer", "activations", "buffers"};
using BytesByKind = std::array<int64_t, kMemoryKinds>;

/// One step of the first rank of a pipeline stage.
struct RankStep {
  [[nodiscard]] int64_t peak_bytes() const;

  BytesByKind at_peak{};
  int64_t own_parameters = 0;
  BytesByAxis sent{};
  int64_t fsdp_collectives = 0;
  double product_flops = 0;
  double attention_flops = 0;
  double written_bytes = 0;
  int64_t tp_bytes_in_pieces = 0;
  int64_t fsdp_bytes_copied = 0;  ///< between the order of the collectives and that of the weights
  double optimizer_flops = 0;     ///< on whole matrices, of the stage's busiest rank
  int64_t optimizer_bytes = 0;    ///< its shards of those matrices, which travel there and back
};

/// A run as the planner follows it, with what it has priced so far.
struct Replay {
  Rehearsal rehearsal;
  const parallel::PipelinePlan* pipeline;
  parallel::FsdpOptions fsdp;
  int shard_degree;
  int replicas;
  int64_t passes;
  bool on_gpu;
  std::map<std::pair<int, nn::Keep>, UnitCost> costs;  ///< by the first unit of each kind
  const optim::Optimizer* optimizer = nullptr;         ///< null counts AdamW's state
  bool rehearses = true;  ///< if not, each unit is given its `least_cost`
  std::vector<int> first_of_kind;
  std::map<std::string, std::string> unpriced;   ///< the units whose rehearsal failed, and why
  std::map<std::string, std::set<int>> holders;  ///< as in PipelinePlan
};

/// The elements of optimizer state for a shard of the parameter that has `shard_numel` elements.
double state_elements(const optim::Optimizer* optimizer, const nn::Parameter& parameter,
                      double shard_numel);

/// Goes through the rank's schedule in FSDP's order, with bytes in place of tensors.
RankStep replay_rank(Replay& replay, int pipeline_rank);

}  // namespace meshtrain::trainer
