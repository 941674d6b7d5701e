#pragma once

#include "device/cpu.h"
#include "tests/support/checks.h"

namespace meshtrain::test {

using KernelCase = std::tuple<device::InstructionSet, at::ScalarType>;

/// Runs a test on each instruction set that this CPU has, in each dtype.
class KernelTest : public testing::TestWithParam<KernelCase> {
 public:
  static auto cases() {
    using device::InstructionSet;
    return testing::Combine(
        testing::Values(InstructionSet::kPortable, InstructionSet::kAvx2, InstructionSet::kAvx512,
                        InstructionSet::kAvx512Bfloat16),
        testing::Values(at::kFloat, at::kBFloat16));
  }
  static std::string name(const testing::TestParamInfo<KernelCase>& info) {
    std::string text =
        device::name_of(std::get<0>(info.param)) + c10::toString(std::get<1>(info.param));
    std::erase_if(text, [](unsigned char letter) { return std::isalnum(letter) == 0; });
    return text;
  }

 protected:
  void SetUp() override {
    const device::InstructionSet wanted = std::get<0>(GetParam());
    if (device::instruction_set() < wanted) GTEST_SKIP() << "this CPU lacks the instructions";
    device::limit_instruction_set(wanted);
    ASSERT_EQ(device::instruction_set(), wanted);
  }
  void TearDown() override {
    device::limit_instruction_set(device::InstructionSet::kAvx512Bfloat16);
  }

  static at::ScalarType dtype() { return std::get<1>(GetParam()); }
  /// In bfloat16, two roundings of the largest value.
  static double tolerance() { return dtype() == at::kFloat ? 5e-6 : 0x1p-6; }
  /// A view with a gap after each row, and NaN in the gap.
  at::Tensor strided(std::vector<int64_t> shape) {
    const int64_t width = shape.back();
    shape.back() += 3;
    const at::Tensor wide = random.normal(shape, dtype());
    wide.slice(-1, width).fill_(NAN);
    return wide.narrow(-1, 0, width);
  }

  Random random{7};
};

}  // namespace meshtrain::test
