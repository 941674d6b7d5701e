#include "kernels/self_check.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>

#include "diagnostics/text.h"
#include "kernels/detail/fallbacks.h"
#include "kernels/gpu/block.h"
#include "kernels/matmul.h"
#include "tests/support/checks.h"
#include "tests/support/fibers.h"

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
  static std::vector<std::string> reports_of(const std::vector<kernels::KernelCheck>& checks,
                                             at::ScalarType dtype) {
    std::vector<std::string> reports;
    for (const kernels::KernelFault& fault : kernels::use_gpu_kernels_that_pass(checks, dtype))
      reports.push_back(fault.report());
    return reports;
  }
};

TEST_F(SelfCheck, EachOperationHasOneAndTheGpusCodePassesIt) {
  const at::Device device = use_gpu_if_asked() ? at::Device(at::kCUDA, 0) : at::kCPU;
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
    EXPECT_EQ(reports_of(kernels::kernel_checks(at::TensorOptions(device).dtype(dtype)), dtype),
              std::vector<std::string>());
  }
  for (int operation = 0; operation < static_cast<int>(Operation::kCount); ++operation) {
    EXPECT_EQ(variant_of(static_cast<Operation>(operation)), Variant::kGpu) << operation;
  }
}

TEST_F(SelfCheck, TheGpusReductionsPassInFibersAndFailWithoutTheirBarriers) {
  {
    const KernelsInFibers fibers;
    EXPECT_EQ(reports_of(kernels::kernel_checks(at::kFloat), at::kFloat),
              std::vector<std::string>());
  }
  const KernelsInFibers careless(KernelsInFibers::Barriers::kIgnored);
  EXPECT_TRUE(contains(join(reports_of(kernels::kernel_checks(at::kFloat), at::kFloat)),
                       {"RMSNorm", "cross-entropy", "SwiGLU of experts"}));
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
  const std::vector<std::string> reports = reports_of(checks, at::kFloat);
  ASSERT_EQ(reports.size(), 3);
  EXPECT_TRUE(contains(reports[0], {"RMSNorm", "reference takes over"}));
  EXPECT_TRUE(contains(reports[1], {"RoPE"}));
  EXPECT_TRUE(contains(reports[2], {"AdamW", "no kernel image"}));
  for (const Operation spoiled : {Operation::kRmsNorm, Operation::kRope, Operation::kAdamW}) {
    EXPECT_EQ(variant_of(spoiled), Variant::kReference);
  }
  EXPECT_EQ(variant_of(Operation::kGatedActivation), Variant::kGpu);
}

TEST_F(SelfCheck, ALongSequencesCheckFindsAFaultInItsLateTokens) {
  const kernels::KernelCheck sound = kernels::attention_checks(
      {.heads = 2, .kv_heads = 1, .head_dim = 16, .query_positions = at::arange(1031, at::kLong)},
      at::kFloat)[0];
  EXPECT_EQ(kernels::fault_of(sound, Variant::kCpu, at::kFloat), "");
  for (const int result : {0, 2, 3, 4}) {
    kernels::KernelCheck spoiled = sound;
    spoiled.run = [&] {
      const std::vector<at::Tensor> results = sound.run();
      const at::Tensor late = results.at(result).slice(1, results.at(result).size(1) * 3 / 4);
      if (variant_of(Operation::kAttention) == Variant::kCpu) late.zero_();
      return results;
    };
    // Even by the tolerance of bfloat16.
    EXPECT_NE(kernels::fault_of(spoiled, Variant::kCpu, at::kBFloat16), "") << result;
  }
}

TEST_F(SelfCheck, AnOddVocabularyIsPaddedAndOtherUnalignedGemmsAreNamedOnce) {
  kernels::force_variant_of_all(Variant::kGpu);
  kernels::take_fallbacks();
  const at::Tensor x = at::ones({5, 16}, at::kBFloat16);
  const at::Tensor weight = at::ones({50257, 16}, at::kBFloat16);
  const at::Tensor logits = kernels::empty_for_matmul(x, 5, 50257, at::kBFloat16);
  kernels::matmul(logits, x, weight.t(), kernels::Write::kOverwrite);
  kernels::matmul(x.clone(), logits, weight, kernels::Write::kOverwrite);
  kernels::matmul(weight.to(at::kFloat), logits.t(), x, kernels::Write::kAccumulate);
  EXPECT_TRUE(logits.eq(16).all().item<bool>());
  EXPECT_EQ(kernels::take_fallbacks(), std::vector<std::string>());
  for (int i = 0; i < 2; ++i)
    kernels::matmul(logits.contiguous(), x, weight.t(), kernels::Write::kOverwrite);
  const std::vector<std::string> named = kernels::take_fallbacks();
  ASSERT_EQ(named.size(), 1);
  EXPECT_TRUE(contains(named[0], {"not aligned", "multiples of 8"}));
}

TEST_F(SelfCheck, TheNormOfAHeadTakesOnlyTheThreadsThatItFills) {
  EXPECT_EQ(kernels::gpu::team_size_for(128), 16);
  EXPECT_EQ(kernels::gpu::team_size_for(100), 16);
  EXPECT_EQ(kernels::gpu::team_size_for(256), kernels::gpu::kWarpSize);
  EXPECT_EQ(kernels::gpu::team_size_for(257), kernels::gpu::kThreads);
}

}  // namespace
}  // namespace meshtrain::test
