#pragma once

#include <optional>
#include <string>

#include "job/mesh_keys.h"
#include "parallel/pipeline/pipeline.h"

namespace meshtrain::job {

/// Cuts the model into stages as `keys.split` says, and lists each rank's actions. It refuses a
/// split that does not suit the model or the schedule. A run without a pipeline ignores the split.
parallel::PipelinePlan plan_pipeline(const MeshKeys& keys, const nn::Model& model, int64_t seq_len);

/// Returns why `keys.split` cannot be used with the keys' pipeline degree and schedule, or nothing.
std::optional<std::string> misfit_of_split(const MeshKeys& keys, const nn::Model& model);
/// Refuses a spelled-out split that no schedule could run, since it does not list the model.
void check_modules_of_split(const MeshKeys& keys, const nn::Model& model);

/// Spells the plan's split as `parallelism.module_fqns_per_model_part` takes it.
StageModules modules_by_stage(const parallel::PipelinePlan& plan, const nn::Model& model);
/// Names what a pipeline rank holds, as in "embedding, layers 0-3; layer 11, head".
std::string describe_stages(const parallel::PipelinePlan& plan, int pipeline_rank);

}  // namespace meshtrain::job
