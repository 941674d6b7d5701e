#pragma once

#include "models/family.h"

namespace meshtrain::models::mixtral {

/// Mixtral (Jiang et al. 2024): a Mistral with a mixture of experts in every layer.
Family family();

}  // namespace meshtrain::models::mixtral
