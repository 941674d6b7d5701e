#pragma once

#include "models/sizes.h"
#include "parallel/tensor/plan.h"

namespace meshtrain::models::common {

/// The plan of the common decoder, given that of the modules in its attention.
parallel::Plan decoder_plan(const ModelSizes& sizes, const parallel::Plan& attention);

}  // namespace meshtrain::models::common
