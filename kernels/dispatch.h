#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>

namespace meshtrain::kernels {

/// Kernels whose variant is chosen together, as a forward and its backward are.
enum class Operation : uint8_t {
  kMatmul,
  kRmsNorm,
  kRope,
  kGatedActivation,
  kAttention,
  kCudnnAttention,  ///< within the GPU's attention; without it, that takes the flash kernel
  kCrossEntropy,
  kAdamW,
  kGradientNorm,
  kInitialValues,
  kCopies,
  kGroupedMatmul,
  kSumRows,
  kCausalConv,
  kDeltaRule,
  kGatedNorm,
  kCount,
};

/// Returns the name that users see, as in "RMSNorm".
std::string name_of(Operation operation);

enum class Variant : uint8_t { kCpu, kGpu, kReference, kShapes };

/// Overrides dispatch for the whole process; `std::nullopt` restores dispatch by device. The GPU
/// variants also run on the host, slowly.
void force_variant(Operation operation, std::optional<Variant> variant);
void force_variant_of_all(std::optional<Variant> variant);
std::optional<Variant> forced_variant(Operation operation);
Variant variant_for(Operation operation, const at::Tensor& tensor);

/// Names the kernel that the operation uses on that device and dtype, at typical shapes. The name
/// is empty if the device lacks the operation.
std::string kernel_serving(Operation operation, const at::TensorOptions& options);
namespace cpu {
std::string kernel_name(Operation operation, at::ScalarType dtype);
}
namespace gpu {
std::string kernel_name(Operation operation, const at::Tensor& heads);
}

/// Forces a variant for as long as it lives.
class ForcedVariant {
 public:
  ForcedVariant(Operation operation, std::optional<Variant> variant)
      : operation_(operation), before_(forced_variant(operation)) {
    force_variant(operation, variant);
  }
  ForcedVariant(const ForcedVariant&) = delete;
  ForcedVariant& operator=(const ForcedVariant&) = delete;
  ~ForcedVariant() { force_variant(operation_, before_); }

 private:
  Operation operation_;
  std::optional<Variant> before_;
};

}  // namespace meshtrain::kernels
