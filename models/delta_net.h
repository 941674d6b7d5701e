#pragma once

#include "models/family.h"
#include "nn/delta_heads.h"

// The hybrids: the common decoder, in which some layers have a Gated DeltaNet (Yang et al. 2025) in
// place of attention.
namespace meshtrain::models::common {

/// Returns the family with such layers: their keys, their plan, and the tensors' names that all
/// hybrids of `transformers` share. The names of the input projections are left to the caller.
Family with_delta_net(Family family);

/// Returns whether any layer of the model has a Gated DeltaNet.
bool has_delta_net(const ModelSizes& sizes);
/// Returns the heads of a hybrid's DeltaNet layers.
nn::DeltaHeads delta_heads_of(const ModelSizes& sizes);
/// Gives them to a flavor.
void set_delta_heads(ModelSizes& sizes, const nn::DeltaHeads& heads);

/// An `HfClass::read` for a hybrid. It reads which layers are of which kind.
void read_hybrid_config(const HfFields& config, HfModel& model);
/// The `HfClass::write` that goes with it.
void write_hybrid_config(const ModelSizes& sizes, nlohmann::json& config);

}  // namespace meshtrain::models::common
