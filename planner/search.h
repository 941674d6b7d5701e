#pragma once

#include <vector>

#include "planner/estimate.h"
#include "planner/search_space.h"

// In these functions the mesh of `spec` is not read. `keys` has the settings that are not varied.
namespace meshtrain::planner {

/// Returns some layouts of that many ranks that fit, the fastest first, each with its local batch,
/// pipeline schedule and activation checkpointing. `keys` is itself one of the candidates.
std::vector<Estimate> search_layouts(const job::StepSpec& spec, const job::MeshKeys& keys,
                                     const job::BatchSizes& batch, int world_size,
                                     const Machine& machine, const Pins& pins = {},
                                     UnitCode code = UnitCode::kAlwaysRun);
/// The same for the global batch of `batch`, and for those that take one accumulation step.
std::vector<Estimate> search_at_any_batch(const job::StepSpec& spec, const job::MeshKeys& keys,
                                          job::BatchSizes batch, int world_size,
                                          const Machine& machine);

/// Returns the fastest way to run the layout whose degrees `keys` has, at the global batch of
/// `batch`. A split that suits the layout is kept. If no way fits, it returns the leanest, which
/// says so. It refuses a layout or a pinned setting that does not suit the sizes.
Estimate tune_layout(const job::StepSpec& spec, const job::MeshKeys& keys,
                     const job::BatchSizes& batch, const Machine& machine, const Pins& pins = {});

}  // namespace meshtrain::planner
