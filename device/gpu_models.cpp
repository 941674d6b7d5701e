#include "device/gpu_models.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <set>
#include <sstream>
#include <string>

namespace meshtrain::device {
namespace {

// The first match wins, so a variant ("H100 PCIe") comes before its base model ("H100").
constexpr std::array kModels{
    GpuModel{"a100-40gb", "A100 40GB", 312, 19.5, 39.4, 1555, 300},
    GpuModel{"a100", "A100", 312, 19.5, 79.1, 2039, 300},
    GpuModel{"h100-pcie", "H100 PCIe", 756, 51, 79.1, 2000, 64},
    GpuModel{"h100-nvl", "H100 NVL", 835, 60, 93.1, 3900, 64},
    GpuModel{"h100", "H100", 989, 67, 79.1, 3350, 450},
    GpuModel{"h200-nvl", "H200 NVL", 835, 60, 139.8, 4800, 64},
    GpuModel{"h200", "H200", 989, 67, 139.8, 4800, 450},
    GpuModel{"b200", "B200", 2250, 75, 178.3, 7700, 900},
    GpuModel{"l40s", "L40S", 362, 91.6, 44.4, 864, 32},
    GpuModel{"rtx4090", "RTX 4090", 165.2, 82.6, 23.5, 1008, 32},
    GpuModel{"rtx5090", "RTX 5090", 209.5, 104.8, 31.4, 1792, 64},
};

std::set<std::string> words_of(std::string_view name) {
  std::string text(name);
  std::ranges::replace(text, '-', ' ');
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

}  // namespace

std::span<const GpuModel> gpu_models() { return kModels; }

std::optional<GpuModel> find_gpu_model(std::string_view name) {
  const std::set<std::string> words = words_of(name);
  // These variants share a listed model's name but are slower.
  for (const char* lesser : {"MIG", "Laptop", "D"}) {
    if (words.contains(lesser)) return std::nullopt;
  }
  for (const GpuModel& model : kModels) {
    if (std::ranges::includes(words, words_of(model.words_in_name))) return model;
  }
  return std::nullopt;
}

}  // namespace meshtrain::device
