#pragma once

#include <map>
#include <optional>

#include "job/compute_keys.h"
#include "job/layout.h"
#include "models/model_spec.h"
#include "optim/optimizer_spec.h"
#include "parallel/pipeline/pipeline.h"

namespace meshtrain::job {

/// The batches that a mesh must be able to split.
struct BatchSizes {
  int64_t seq_len = 0;
  int64_t global = -1;                 ///< The samples of a step. -1 leaves them to the mesh.
  std::map<int64_t, int64_t> changes;  ///< Later global batches, by the first step of their stage.
  std::optional<int64_t> validation_seq_len;  ///< It is unset unless the run validates a loss.
};

/// How a step is split over the ranks. Nothing in it is left to choose.
struct MeshSpec {
  MeshKeys keys;
  Layout layout;
  BatchSizes batch;
  int64_t micro_batch = 0;  ///< The samples of one forward pass.
  parallel::PipelinePlan pipeline;
  parallel::FsdpOptions fsdp;
  /// The bitwise mode cuts each tensor-parallel dimension into this many pieces, which is the
  /// largest `tp` that it allows for the model. It is 0 if the mode is off.
  int bitwise_pieces = 0;
};

/// All that the arithmetic of a step depends on, apart from its samples and its learning rate.
/// `plan`, `eval` and `check` need no more of a job than this.
struct StepSpec {
  /// Returns this step on another mesh, or refuses what cannot be split that way.
  [[nodiscard]] StepSpec on_mesh(const MeshKeys& keys, BatchSizes batch, int world_size) const;

  models::ModelSpec model;
  double z_loss = 0;
  nn::Balancing balancing;
  optim::OptimizerSpec optimizer;
  ComputeKeys compute;
  bool saves_in_background = false;  ///< Such a save keeps a copy of the state in memory.
  MeshSpec mesh;
};

parallel::FsdpOptions fsdp_options(const MeshKeys& keys);

/// Refuses what `training.bitwise` does not cover, if it is set. Of `step.mesh` it needs only the
/// layout.
void check_bitwise(const StepSpec& step);
/// Returns what `MeshSpec::bitwise_pieces` holds.
int bitwise_pieces(const StepSpec& step);

/// Lowers the local batch and the micro-batch until they divide each global batch, which is set.
MeshKeys fit_batch(MeshKeys keys, const BatchSizes& batch, const Layout& layout);

}  // namespace meshtrain::job
