#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

namespace meshtrain::kernels {

/// Kernels whose variant is chosen together, as a forward and its backward are.
enum class Operation : uint8_t {
  kMatmul,
  kRmsNorm,
  kRope,
  kSwiglu,
  kAttention,
  kCudnnAttention,  ///< within the GPU's attention; without it, that takes the flash kernel
  kCrossEntropy,
  kAdamW,
  kGradientNorm,
  kInitialValues,
  kCopies,
  kCount,
};

enum class Variant : uint8_t { kCpu, kGpu, kReference, kShapes };

/// Holds for the whole process. Nothing goes back to choosing by device. The GPU's variants also
/// run on the host, slowly.
void force_variant(Operation operation, std::optional<Variant> variant);
void force_variant_of_all(std::optional<Variant> variant);
Variant variant_for(Operation operation, const at::Tensor& tensor);

}  // namespace meshtrain::kernels
