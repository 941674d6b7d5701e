#pragma once

#include <functional>
#include <string>
#include <vector>

#include "kernels/dispatch.h"

namespace meshtrain::kernels {

struct KernelCheck {
  Operation operation;
  std::string name;
  /// Calls the operation on the same small inputs each time, and returns all that it wrote.
  std::function<std::vector<at::Tensor>()> run;
};

/// One for each operation, on that device and in that dtype.
std::vector<KernelCheck> kernel_checks(const at::TensorOptions& options);

/// Runs each check in the GPU's variant and in the reference. Where the two differ, or the first
/// throws, the reference takes over. Returns a line on each such kernel.
std::vector<std::string> use_gpu_kernels_that_pass(const std::vector<KernelCheck>& checks,
                                                   at::ScalarType dtype);

}  // namespace meshtrain::kernels
