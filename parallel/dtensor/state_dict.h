#pragma once

#include <map>
#include <string>

#include "parallel/dtensor/dtensor.h"

namespace meshtrain::parallel {

/// A rank's parts of named tensors. They share memory with their owner, so loading writes to it.
using StateDict = std::map<std::string, DTensor>;
using FullStateDict = std::map<std::string, at::Tensor>;

/// Gathers the full tensors on every rank. All ranks of the tensors' meshes must call it.
FullStateDict full_state_dict(World& world, const StateDict& state);

/// Copies this rank's shards out of the full tensors.
void load_full_state_dict(const StateDict& into, const FullStateDict& from);
/// Reshards `from` into `into`. The meshes must match, and all their ranks must call it.
void load_state_dict(World& world, const StateDict& into, const StateDict& from);

}  // namespace meshtrain::parallel
