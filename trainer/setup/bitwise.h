#pragma once

#include "trainer/config/config.h"

// What `training.bitwise` asks of a config whose sizes and layout are resolved.
namespace meshtrain::trainer {

/// How many pieces the mode cuts each tensor-parallel dimension into: the largest `tp` that it
/// allows for this model. 0 if the mode is off.
int bitwise_pieces(const Config& config);

/// Refuses what the mode does not cover.
void check_bitwise(const Config& config);

}  // namespace meshtrain::trainer
