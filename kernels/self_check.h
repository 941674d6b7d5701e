#pragma once

#include <functional>
#include <string>
#include <vector>

#include "kernels/dispatch.h"

namespace meshtrain::kernels {

struct KernelCheck {
  Operation operation;
  std::string name;
  /// Calls the operation on the same inputs each time, and returns all that it wrote.
  std::function<std::vector<at::Tensor>()> run;
};

/// One for each operation, on small inputs on that device and in that dtype.
std::vector<KernelCheck> kernel_checks(const at::TensorOptions& options);
/// At the shapes and strides of real models, which takes a CPU some seconds.
std::vector<KernelCheck> full_size_kernel_checks(const at::TensorOptions& options);

/// One call of attention, with its tensors laid out as a model lays them out.
struct AttentionCase {
  int64_t batch = 1;
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  at::Tensor query_positions;
  /// Of keys that come from other ranks. Undefined for the queries' own.
  at::Tensor key_positions;
  bool documents = false;
};
/// Their cost in the reference grows only with the length, not with its square.
std::vector<KernelCheck> attention_checks(const AttentionCase& shape,
                                          const at::TensorOptions& options);

/// Runs the check in the reference and in the variant `tuned`. Returns how they differ, or what the
/// second threw, and is empty if all is well. The choice of kernels stays as it was, and
/// `take_fallbacks` then has the slower paths that the second took.
std::string fault_of(const KernelCheck& check, Variant tuned, at::ScalarType dtype);

/// Runs each check in the GPU's variant and in the reference. Where the two differ, or the first
/// throws, the reference takes over. Returns a line on each such kernel.
std::vector<std::string> use_gpu_kernels_that_pass(const std::vector<KernelCheck>& checks,
                                                   at::ScalarType dtype);

}  // namespace meshtrain::kernels
