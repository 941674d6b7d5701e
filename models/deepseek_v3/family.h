#pragma once

#include "models/family.h"

namespace meshtrain::models::deepseek_v3 {

Family family();
parallel::Plan plan(const ModelSizes& sizes);

}  // namespace meshtrain::models::deepseek_v3
