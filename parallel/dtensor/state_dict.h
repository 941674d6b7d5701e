#pragma once

#include <map>
#include <string>

#include "parallel/dtensor/dtensor.h"

namespace meshtrain::parallel {

/// A rank's parts of named tensors. They share memory with their owner, so loading writes to it.
using StateDict = std::map<std::string, DTensor>;
using FullStateDict = std::map<std::string, at::Tensor>;

/// All ranks of the tensors' meshes call this together, and each gets everything.
FullStateDict full_state_dict(World& world, const StateDict& state);

/// Each rank takes its parts of the whole tensors.
void load_full_state_dict(const StateDict& into, const FullStateDict& from);
/// `from` is on the same meshes, with any placements. All their ranks call this together.
void load_state_dict(World& world, const StateDict& into, const StateDict& from);

}  // namespace meshtrain::parallel
