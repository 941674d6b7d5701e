#pragma once

#include <optional>
#include <string>

#include "nn/model.h"
#include "parallel/comm/group.h"
#include "trainer/step/batches.h"

// The fixed-point formats of a step's gradients in the bitwise mode. They follow from the step
// alone, so a checkpoint needs to hold nothing of them.
namespace meshtrain::trainer {

/// Call it before the model is sharded.
void sum_gradients_in_fixed_point(nn::Model& model);
bool has_fixed_point_gradients(const nn::Model& model);

/// Gives each parameter the format that suits nearly every step of that size.
void reset_gradient_formats(nn::Model& model, const Batches& batches);

/// Gives each format the largest term of any rank. If all are finite, it moves the range of those
/// that have overflowed or were too coarse, and returns the first one's parameter: the step must
/// then be run again.
std::optional<std::string> refit_gradient_formats(const nn::Model& model,
                                                  const parallel::Group& everyone);

}  // namespace meshtrain::trainer
