#pragma once

#include "nn/model.h"
#include "trainer/setup/job.h"

namespace meshtrain::trainer {

/// Logs the lines that open a run: its job, model, data and layout.
void describe(const Job& job, const nn::Model& model, const Log& log);

}  // namespace meshtrain::trainer
