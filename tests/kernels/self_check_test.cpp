#include "kernels/self_check.h"

#include <ATen/ops/ones.h>

#include "tests/support/checks.h"

namespace meshtrain::test {
namespace {

using kernels::Operation;
using kernels::Variant;

class SelfCheck : public testing::Test {
 protected:
  void TearDown() override { kernels::force_variant_of_all(std::nullopt); }
  static Variant variant_of(Operation operation) {
    return kernels::variant_for(operation, at::ones({1}));
  }
};

TEST_F(SelfCheck, EachOperationHasOneAndTheGpusCodePassesIt) {
  const at::Device device = use_gpu_if_asked() ? at::Device(at::kCUDA, 0) : at::kCPU;
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
    EXPECT_EQ(kernels::use_gpu_kernels_that_pass(
                  kernels::kernel_checks(at::TensorOptions(device).dtype(dtype)), dtype),
              std::vector<std::string>());
  }
  for (int operation = 0; operation < static_cast<int>(Operation::kCount); ++operation) {
    EXPECT_EQ(variant_of(static_cast<Operation>(operation)), Variant::kGpu) << operation;
  }
}

TEST_F(SelfCheck, AKernelThatIsWrongOrThrowsIsNamedAndReplaced) {
  std::vector<kernels::KernelCheck> checks = kernels::kernel_checks(at::kFloat);
  const auto spoil = [&](Operation operation, const std::function<void(const at::Tensor&)>& fault) {
    auto& run = std::ranges::find(checks, operation, &kernels::KernelCheck::operation)->run;
    run = [=, sound = run] {
      const std::vector<at::Tensor> results = sound();
      if (variant_of(operation) == Variant::kGpu) fault(results.back().flatten()[-1]);
      return results;
    };
  };
  spoil(Operation::kRmsNorm, [](const at::Tensor& value) { value.add_(0.1); });
  spoil(Operation::kRope, [](const at::Tensor& value) { value.fill_(NAN); });
  spoil(Operation::kAdamW, [](const at::Tensor&) { throw std::runtime_error("no kernel image"); });
  const std::vector<std::string> reports = kernels::use_gpu_kernels_that_pass(checks, at::kFloat);
  ASSERT_EQ(reports.size(), 3);
  EXPECT_TRUE(contains(reports[0], {"RMSNorm", "reference takes over"}));
  EXPECT_TRUE(contains(reports[1], {"RoPE"}));
  EXPECT_TRUE(contains(reports[2], {"AdamW", "no kernel image"}));
  for (const Operation spoiled : {Operation::kRmsNorm, Operation::kRope, Operation::kAdamW}) {
    EXPECT_EQ(variant_of(spoiled), Variant::kReference);
  }
  EXPECT_EQ(variant_of(Operation::kSwiglu), Variant::kGpu);
}

}  // namespace
}  // namespace meshtrain::test
