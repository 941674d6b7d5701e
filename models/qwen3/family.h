#pragma once

#include "models/family.h"

namespace meshtrain::models::qwen3 {

Family family();
parallel::Plan plan(const ModelSizes& sizes);

}  // namespace meshtrain::models::qwen3
