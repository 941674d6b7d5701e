#pragma once

#include "optim/optimizer.h"

namespace meshtrain::optim {

/// Adam with decoupled weight decay (Loshchilov and Hutter 2019), in one fused pass. Its state is
/// exp_avg and exp_avg_sq, as in PyTorch.
Algorithm adamw();

}  // namespace meshtrain::optim
