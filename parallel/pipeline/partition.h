#pragma once

#include <cstdint>
#include <vector>

#include "parallel/fsdp/sharded_model.h"

namespace meshtrain::parallel {

/// Cuts units with these costs into `stages` runs of at least one, as evenly as can be: the sum of
/// the squares of the runs' costs is the least.
std::vector<UnitRange> partition_by_cost(const std::vector<int64_t>& costs, int stages);

}  // namespace meshtrain::parallel
