#pragma once

#include "checkpoint/reader.h"
#include "nn/model.h"

namespace meshtrain::trainer {

/// Refuses a checkpoint that does not hold exactly this model's weights and buffers. It reads only
/// the index.
void check_tensors(const checkpoint::Reader& reader, const nn::Model& model);

}  // namespace meshtrain::trainer
