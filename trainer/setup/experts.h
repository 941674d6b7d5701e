#pragma once

#include "diagnostics/log.h"
#include "nn/mixture_of_experts.h"
#include "trainer/config/config.h"

// The settings of a run that depend on whether its model has experts. The sizes are resolved.
namespace meshtrain::trainer {

bool has_experts(const Config::Model& model);

/// `[moe]`, with the family's defaults for what is unset.
nn::Balancing balancing_of(const Config& config);

/// Fills those defaults in. For a dense model, it warns of the keys that have no effect, and sets
/// ep and etp to 1.
void resolve_experts(Config& config, const Log& log);

}  // namespace meshtrain::trainer
