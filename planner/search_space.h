#pragma once

#include <set>
#include <string>
#include <vector>

#include "planner/cost_bound.h"

// These functions list what a search chooses from, always in the same order.
namespace meshtrain::planner {

/// The settings that a search would vary, but must leave as they are.
struct Pins {
  /// Pins the settings of these config keys, and passes over all other names.
  static Pins of(const std::set<std::string>& keys);

  bool local_batch = false;
  bool micro_batch = false;
  bool schedule = false;
  bool recomputation = false;
  bool split = false;  ///< Unless it is pinned, a split is dropped for a pipeline that it misfits.
};

/// The layouts include tensor parallelism across machines, which is slow but may be all that fits.
std::vector<job::Layout> layouts_of(int world_size, int64_t experts, const Machine& machine);

/// Without a global batch, the local one may be up to 8, or a power of two with up to 64K tokens,
/// or divide the given one.
std::vector<BatchSplit> batch_splits(const job::BatchSizes& batch, const job::MeshKeys& given,
                                     const job::Layout& layout, const Pins& pins);

}  // namespace meshtrain::planner
