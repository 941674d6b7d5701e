#pragma once

#include <cstdint>

#include "trainer/config/config.h"

namespace meshtrain::trainer {

/// Linear warm-up, then constant, then decay. Steps count from 1.
double learning_rate(const Config& config, int64_t step);

}  // namespace meshtrain::trainer
