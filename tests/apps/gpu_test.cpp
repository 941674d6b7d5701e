#include "device/gpu.h"
#include "diagnostics/text.h"
#include "tests/support/program.h"

namespace meshtrain::test {
namespace {

/// But for that of a slow rank, which other tests on the same cores can cause.
std::string warnings_of(const Result& result) {
  std::istringstream lines(result.err);
  std::string warnings;
  for (std::string line; std::getline(lines, line);) {
    if (!contains(line, {"was the slowest"})) warnings += line + "\n";
  }
  return warnings;
}

/// `make test-cuda-build` also runs these on the CUDA build's program.
class AnyBuild : public ReferenceRun {};

TEST_F(AnyBuild, GivesTheReferenceRunOnTheCpu) {
  for (const std::string layout : {"fsdp=1", "fsdp=2,tp=2"}) {
    EXPECT_EQ(warnings_of(succeed(reference(layout) + on_layout(layout))), "");
    expect_same_run(metrics(layout), published(), 1e-4);
  }
}

TEST_F(AnyBuild, GivesItWithTheKernelsOfAGraphicsCardRunOnTheHost) {
  for (const std::string layout : {"fsdp=2", "cp=2,tp=2"}) {
    EXPECT_EQ(warnings_of(succeed(reference(layout, "--debug.kernels=gpu") + on_layout(layout))),
              "");
    expect_same_run(metrics(layout), published(), 1e-4);
  }
}

TEST_F(AnyBuild, RefusesCudaWhereThereIsNone) {
  EXPECT_TRUE(ends_with_error(run(train("run", "--job.device=cuda")), 2, {"job.device", "no GPU"}));
}

TEST_F(AnyBuild, PlansForAnotherMachine) {
  EXPECT_TRUE(
      contains(succeed(words("plan configs/llama3_8b.toml --world-size 8 --device h100")).out,
               {"8,030,261,248"}));
}

std::vector<std::string> layouts() {
  if (device::gpu_count() < 2) return {"fsdp=1"};
  return {"fsdp=1", "fsdp=2", "ddp=2", "tp=2", "cp=2", "pp=2"};
}

TEST_F(ReferenceRun, HoldsOnAGpu) {
  if (!use_gpu_if_asked()) GTEST_SKIP() << "`make test-gpu` runs this";
  for (const std::string& layout : layouts()) {
    EXPECT_EQ(warnings_of(succeed(reference(layout, "--job.device=cuda") + on_layout(layout))), "");
    expect_same_run(metrics(layout), published(), 1e-4);
  }
  EXPECT_EQ(
      succeed(reference("narrow", "--job.device=cuda --training.mixed_precision_param=bfloat16"))
          .err,
      "");
  EXPECT_NEAR(metrics("narrow").back().at("loss"), published().back().at("loss"), 0.02);
}

class Gpu : public SmallRun {};

TEST_F(Gpu, ResumesARunOfTheCpuAndHandsItBack) {
  if (!use_gpu_if_asked()) GTEST_SKIP() << "`make test-gpu` runs this";
  const std::string flags =
      "--model.document_mask --model.eos_id=46 --checkpoint.async_mode=async --job.device=";
  succeed(train("cpu", flags + "cpu"));
  for (const std::string& layout : layouts()) {
    copy_step("cpu", 4, layout);
    succeed(train(layout, flags + "cuda --training.steps=9") + on_layout(layout));
    succeed(train(layout, flags + "cpu --checkpoint.load_step=8"));
    expect_same_run(metrics(layout), metrics("cpu"), 1e-4, 5);
  }
}

}  // namespace
}  // namespace meshtrain::test
