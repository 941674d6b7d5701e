#include "device/gpu_models.h"

#include <gtest/gtest.h>

namespace meshtrain::test {
namespace {

TEST(GpuModels, AreKnownByTheDriversNames) {
  const auto tflops = [](const char* name) {
    return device::find_gpu_model(name).value_or(device::GpuModel{}).bfloat16_tflops;
  };
  for (const auto& [name, expected] : {std::pair{"NVIDIA A100-SXM4-80GB", 312.0},
                                       {"NVIDIA A100 80GB PCIe", 312},
                                       {"NVIDIA H100 80GB HBM3", 989},
                                       {"NVIDIA H100 PCIe", 756},
                                       {"NVIDIA H100 NVL", 835},
                                       {"NVIDIA H200", 989},
                                       {"NVIDIA B200", 2250},
                                       {"NVIDIA L40S", 362},
                                       {"NVIDIA GeForce RTX 4090", 165.2},
                                       {"NVIDIA GeForce RTX 5090", 209.5},
                                       {"NVIDIA RTX A1000", 0},
                                       {"NVIDIA L40", 0},
                                       {"NVIDIA GeForce RTX 4090 Laptop GPU", 0},
                                       {"NVIDIA H100 80GB HBM3 MIG 1g.10gb", 0}}) {
    EXPECT_EQ(tflops(name), expected) << name;
  }
}

}  // namespace
}  // namespace meshtrain::test
