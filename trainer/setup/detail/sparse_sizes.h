#pragma once

#include "models/sizes.h"
#include "trainer/config/config.h"

// The part of `resolve_sizes` for experts and latent attention. `sizes` is `base` with the keys
// that `model` gives. Each fills in what follows from those, and refuses what does not fit
// together.
namespace meshtrain::trainer {

void resolve_expert_sizes(models::ModelSizes& sizes, const models::ModelSizes& base,
                          const Config::Model& model);

/// For a family that has latent attention, or else to refuse its keys.
void resolve_latent_sizes(models::ModelSizes& sizes, const models::ModelSizes& base,
                          const Config::Model& model, bool family_has_it);

}  // namespace meshtrain::trainer
