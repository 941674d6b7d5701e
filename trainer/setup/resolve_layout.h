#pragma once

#include "trainer/config/config.h"

namespace meshtrain::trainer {

/// Fills in the shard degree and the global batch size, and refuses what cannot be split that way.
/// The model's sizes must be resolved.
void resolve_layout(Config& config, int world_size);

/// Whether the run measures a validation loss. One with tasks needs none.
bool validates_loss(const Config& config);

}  // namespace meshtrain::trainer
