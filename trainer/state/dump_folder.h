#pragma once

#include "trainer/state/starting_point.h"

// Keeps a run from harming another's files.
namespace meshtrain::trainer {

/// Locks the folder for as long as the file is open. Refuses one that is in use, or whose
/// checkpoints have changed since `start` was chosen.
io::File claim_dump_folder(const Config& config, const StartingPoint& start);

/// For a run that is about to start a new log.
void spare_earlier_metrics(const Config& config, const Log& log);

}  // namespace meshtrain::trainer
