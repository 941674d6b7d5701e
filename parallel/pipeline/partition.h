#pragma once

#include <cstdint>
#include <vector>

#include "parallel/fsdp/sharded_model.h"

namespace meshtrain::parallel {

/// Partitions the units into `stages` contiguous, non-empty ranges, balanced by minimizing the sum
/// of the squared stage costs.
std::vector<UnitRange> partition_by_cost(const std::vector<int64_t>& costs, int stages);

}  // namespace meshtrain::parallel
