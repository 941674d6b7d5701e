#pragma once

#include "models/sizes.h"
#include "parallel/tensor/plan.h"

namespace meshtrain::models::common {

/// The plan of the common decoder, but for its attention.
parallel::Plan plan_without_attention(const ModelSizes& sizes);

}  // namespace meshtrain::models::common
