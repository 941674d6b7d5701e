#pragma once

#include <c10/core/ScalarType.h>

#include <optional>
#include <span>
#include <string_view>

namespace meshtrain::device {

/// A GPU model's specifications, from NVIDIA's data sheets. FLOP/s are dense (no sparsity), with
/// float32 accumulation.
struct GpuModel {
  [[nodiscard]] double peak_flops(c10::ScalarType dtype) const {
    return 1e12 * (dtype == c10::kFloat ? float32_tflops : bfloat16_tflops);
  }

  std::string_view key;            ///< as `plan --device` takes it
  std::string_view words_in_name;  ///< as the driver spells them
  double bfloat16_tflops;
  double float32_tflops;
  double memory_gib;
  double memory_gb_per_second;
  double link_gb_per_second;  ///< NVLink or PCIe bandwidth within a node, per direction
};

std::span<const GpuModel> gpu_models();
/// Looks up a model by the name that the driver reports, such as "NVIDIA H100 80GB HBM3".
std::optional<GpuModel> find_gpu_model(std::string_view name);

}  // namespace meshtrain::device
