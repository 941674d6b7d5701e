#pragma once

#include "parallel/pipeline/pipeline.h"
#include "trainer/config/config.h"

// Translates a resolved config into what parallel/ takes.
namespace meshtrain::trainer {

/// Applies tensor and context parallelism, the two axes that split a unit's own work.
parallel::Layouts split_units(nn::Model& model, const Config& config, parallel::World& world);
parallel::PipelinePlan plan_pipeline(const Config& config, const nn::Model& model);
parallel::FsdpOptions fsdp_options(const Config& config);

}  // namespace meshtrain::trainer
