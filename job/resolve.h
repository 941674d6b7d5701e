#pragma once

#include <functional>

#include "job/config.h"
#include "job/device_choice.h"
#include "job/job_spec.h"

namespace meshtrain::job {

/// Refuses a job that cannot fit the machine. Tokenizing may take long, so `resolve_job` asks
/// before it, with no validation samples and then with one, and afterwards for each validation set.
using MemoryCheck = std::function<void(const StepSpec&, int64_t validation_samples)>;

/// Resolves and checks a config. The launcher calls this before it starts any rank, and each rank
/// gets the same from it again.
JobSpec resolve_job(
    const Config& given, int world_size, const Log& log = {},
    const MemoryCheck& check_memory = [](const StepSpec&, int64_t) {});

/// Resolves the model as `resolve_job` would, from whichever of the run's files are at hand.
models::ModelSpec resolve_model_without_data(const Config& config);

/// Resolves all of a step but its mesh, which `StepSpec::on_mesh` adds. It leaves the device as the
/// config has it.
StepSpec resolve_step(const Config& config, models::ModelSpec model, const Log& log = {});
/// Resolves a step with its mesh, for a model that the config describes in full.
StepSpec resolve_step(const Config& config, int world_size);

BatchSizes batch_sizes_of(const Config& config);
/// Returns the batches that `resolve_job` would take from the config, and from the checkpoint that
/// the run goes on from. The global batch is -1 if they leave it to the mesh.
BatchSizes batch_sizes_at_start(const Config& config);
/// The same, but such a global batch is that of the config's own degrees on `world_size` ranks, or
/// on the fewest ranks if they do not suit that many.
BatchSizes batch_sizes_at_start(const Config& config, int world_size);
/// Returns the config's mesh as `resolve_job` would take it, which on a resume is without a
/// pipeline's split that no longer suits it.
MeshKeys mesh_at_start(const Config& config, const models::ModelSpec& model, const Log& log);

}  // namespace meshtrain::job
