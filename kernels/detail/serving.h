#pragma once

#include <string>

#include "kernels/dispatch.h"

namespace meshtrain::kernels {

/// As in "RMSNorm".
std::string name_of(Operation operation);
/// Which kernel serves the operation now, on that device and in that dtype, at a usual model's
/// shapes. Empty for one that the device does not have.
std::string kernel_serving(Operation operation, const at::TensorOptions& options);

}  // namespace meshtrain::kernels
