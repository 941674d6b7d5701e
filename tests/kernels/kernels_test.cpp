#include <ATen/ops/arange.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>

#include "device/threads.h"
#include "kernels/adamw.h"
#include "kernels/copies.h"
#include "kernels/cpu/gemm.h"
#include "kernels/cross_entropy.h"
#include "kernels/dispatch.h"
#include "kernels/gated_activation.h"
#include "kernels/matmul.h"
#include "kernels/random.h"
#include "kernels/random_math.h"
#include "kernels/rms_norm.h"
#include "kernels/rope.h"
#include "tests/kernels/kernel_test.h"

namespace meshtrain::test {
namespace {

namespace reference = kernels::reference;
using kernels::Write;

class Kernels : public KernelTest {};

struct Size {
  int64_t rows;
  int64_t width;
};
constexpr std::array<Size, 6> kShapes{{{1, 2}, {3, 7}, {5, 16}, {67, 33}, {700, 97}, {2, 5003}}};

TEST_P(Kernels, RmsNorm) {
  for (const auto& [rows, width] : kShapes) {
    for (const bool fused : {false, true}) {
      const auto maybe = [&] { return fused ? strided({rows, width}) : at::Tensor(); };
      const at::Tensor x = strided({rows, width});
      const at::Tensor branch = maybe();
      const at::Tensor weight = normal({width}, dtype());
      const double offset = rows % 2 == 0 ? 1 : 0;
      const auto ours = kernels::rms_norm_forward(x, branch, weight, 1e-2, offset);
      const auto plain = reference::rms_norm_forward(x, branch, weight, 1e-2, offset);
      EXPECT_TRUE(identical(ours.sum, plain.sum));
      EXPECT_TRUE(close(ours.normed, plain.normed, tolerance()));
      EXPECT_TRUE(close(ours.inverse_rms, plain.inverse_rms, 5e-6));
      const at::Tensor grad = strided({rows, width});
      const at::Tensor other = maybe();
      const auto back =
          kernels::rms_norm_backward(grad, other, ours.sum, ours.inverse_rms, weight, offset);
      const auto plain_back =
          reference::rms_norm_backward(grad, other, ours.sum, ours.inverse_rms, weight, offset);
      EXPECT_TRUE(close(back.sum, plain_back.sum, tolerance()));
      EXPECT_TRUE(close(back.weight, plain_back.weight, 5e-6));
    }
  }
}

TEST_P(Kernels, Rope) {
  for (const int64_t head_dim : {2, 6, 16, 34, 128}) {
    const at::Tensor x = strided({2, 131, 3, head_dim});
    const at::Tensor angles = normal({131, head_dim});
    for (const auto rotation : {kernels::Rotation::kForward, kernels::Rotation::kBack}) {
      const at::Tensor plain = x.new_empty(x.sizes());
      reference::rope(plain, x, angles, rotation);
      kernels::rope(x, x, angles, rotation);
      EXPECT_TRUE(close(x, plain, tolerance()));
    }
  }
}

using Gating = kernels::Activation::Kind;
constexpr std::array<kernels::Activation, 3> kGatings{
    {{.kind = Gating::kSwiglu},
     {.kind = Gating::kGeglu},
     {.kind = Gating::kClampedSwiglu, .limit = 1, .alpha = 1.7F}}};

/// The activation as its authors write it, for autograd in float64.
at::Tensor plainly_gated(const kernels::GatedRows& rows, kernels::Activation activation) {
  const auto& [gate, up, weights] = rows;
  at::Tensor out = at::silu(gate).mul(up);
  if (activation.kind == Gating::kGeglu) out = at::gelu(gate, "tanh").mul(up);
  if (activation.kind == Gating::kClampedSwiglu) {
    // Older releases of LibTorch give `clamp` a gradient on the limit itself.
    const float limit = activation.limit;
    const at::Tensor capped = gate.where(gate.lt(limit), limit);
    const at::Tensor within = up.where(up.abs().lt(limit), up.detach().clamp(-limit, limit));
    out = capped.mul(capped.mul(activation.alpha).sigmoid()).mul(within.add(1));
  }
  return weights.defined() ? out.mul(weights.unsqueeze(1)) : out;
}

void expect_gated(const kernels::GatedRows& inputs, const at::Tensor& grad,
                  kernels::Activation activation, double tolerance) {
  const auto wide = [](const at::Tensor& x) {
    return x.defined() ? x.cpu().to(at::kDouble).requires_grad_() : x;
  };
  const kernels::GatedRows plain{
      .gate = wide(inputs.gate), .up = wide(inputs.up), .weights = wide(inputs.weights)};
  const at::Tensor expected = plainly_gated(plain, activation);
  expected.backward(grad.cpu().to(at::kDouble));
  const kernels::GatedRows gradients = kernels::gated_gradients(grad, inputs, activation);
  EXPECT_TRUE(close(kernels::gated_forward(inputs, activation), expected.detach(), tolerance));
  EXPECT_TRUE(close(gradients.gate, plain.gate.grad(), tolerance));
  EXPECT_TRUE(close(gradients.up, plain.up.grad(), tolerance));
  if (!inputs.weights.defined()) return;
  EXPECT_TRUE(close(gradients.weights, plain.weights.grad(), tolerance));
}

TEST_P(Kernels, GatedActivations) {
  for (const auto& [rows, width] : kShapes) {
    for (const double scale : {1, 100}) {
      const kernels::GatedRows inputs{.gate = strided({rows, width}).mul_(scale),
                                      .up = strided({rows, width}),
                                      .weights = scale == 1 ? normal({rows}) : at::Tensor()};
      // A value that lies on the limit has no gradient.
      inputs.gate[0][0].fill_(1);
      inputs.up[0][0].fill_(1);
      const at::Tensor grad = strided({rows, width});
      for (const kernels::Activation activation : kGatings) {
        SCOPED_TRACE(static_cast<int>(activation.kind));
        expect_gated(inputs, grad, activation, tolerance());
        const kernels::ForcedVariant forced(kernels::Operation::kGatedActivation,
                                            kernels::Variant::kReference);
        expect_gated(inputs, grad, activation, tolerance());
      }
    }
  }
}

TEST_P(Kernels, CrossEntropy) {
  for (const auto& [rows, width] : kShapes) {
    const at::Tensor logits = strided({rows, width}).mul_(3).sub_(5);
    // Some targets lie before this part of the vocabulary, and some after.
    const at::Tensor targets =
        placed(at::arange(rows, at::kLong).mul(5).remainder(width + 4).add(9));
    const at::Tensor plain = reference::cross_entropy_statistics(logits, targets, 11);
    EXPECT_TRUE(close(kernels::cross_entropy_statistics(logits, targets, 11), plain, 2e-6));
    const at::Tensor expected = logits.clone();
    reference::cross_entropy_gradient(expected, targets, 11, plain.select(1, 0));
    kernels::cross_entropy_gradient(logits, targets, 11, plain.select(1, 0));
    EXPECT_TRUE(close(logits, expected, tolerance()));
  }
}

TEST_P(Kernels, CrossEntropyWithAZLoss) {
  constexpr double kWeight = 0.1;
  // So low that the factor on the softmax is negative in the first row.
  const at::Tensor logits = strided({3, 37});
  logits[0].sub_(20);
  const at::Tensor targets = at::arange(3, at::kLong);
  const at::Tensor wide = logits.cpu().to(at::kDouble).requires_grad_();
  const at::Tensor sums = wide.logsumexp(1);
  const at::Tensor losses = sums.sub(wide.diagonal()).add(sums.square(), kWeight);
  losses.slice(0, 0, 2).sum().backward();
  // The last row is masked.
  targets[2].fill_(-1);
  const at::Tensor shifts = sums.detach().to(at::kFloat).masked_fill(targets.lt(0), INFINITY);
  kernels::cross_entropy_gradient(logits, placed(targets), 0, placed(shifts), kWeight);
  EXPECT_TRUE(close(logits, wide.grad(), tolerance()));
}

TEST_P(Kernels, ASoftCapAndTheGradientThroughIt) {
  for (const auto& [rows, width] : kShapes) {
    // The large cap leaves the logits nearly as they are, where a careless tanh loses digits.
    for (const double cap : {4.0, 5000.0}) {
      const at::Tensor logits = strided({rows, width});
      const at::Tensor wide = logits.cpu().to(at::kDouble).requires_grad_();
      const at::Tensor capped = wide.div(cap).tanh().mul(cap);
      const at::Tensor targets = at::arange(rows, at::kLong).mul(5).remainder(width);
      const at::Tensor sums = capped.logsumexp(1);
      sums.sum().sub(capped.gather(1, targets.unsqueeze(1)).sum()).backward();
      kernels::soft_cap(logits, cap);
      EXPECT_TRUE(close(logits, capped, tolerance()));
      kernels::cross_entropy_gradient(logits, placed(targets), 0,
                                      placed(sums.detach().to(at::kFloat)), 0, cap);
      EXPECT_TRUE(close(logits, wide.grad(), 2 * tolerance()));
    }
  }
}

TEST_P(Kernels, ANanIsNeverLost) {
  const at::Tensor x = strided({1, 40});
  x[0][20].fill_(NAN);
  for (const kernels::Activation activation : kGatings) {
    for (const kernels::GatedRows& inputs : {kernels::GatedRows{.gate = x, .up = x.nan_to_num()},
                                             kernels::GatedRows{.gate = x.nan_to_num(), .up = x}})
      EXPECT_TRUE(kernels::gated_forward(inputs, activation)[0][20].isnan().item<bool>());
  }
  EXPECT_TRUE(kernels::cross_entropy_statistics(x, placed(at::arange(1, at::kLong)), 0)[0][0]
                  .isnan()
                  .item<bool>());
  kernels::soft_cap(x, 3);
  EXPECT_TRUE(x[0][20].isnan().item<bool>());
}

TEST_P(Kernels, ANormDoesNotTurnAnOverflowIntoZeros) {
  const at::Tensor x = strided({2, 40});
  x[1][20].fill_(1e20);
  const at::Tensor normed = kernels::rms_norm_forward(x, {}, x[0].contiguous(), 1e-5).normed;
  EXPECT_TRUE(normed[0].isfinite().all().item<bool>());
  EXPECT_TRUE(normed[1].isnan().all().item<bool>());
}

TEST_P(Kernels, AdamW) {
  std::vector<kernels::AdamWTensors> ours;
  std::vector<kernels::AdamWTensors> plain;
  std::vector<at::Tensor> gradients;
  std::vector<int64_t> sizes{0, 1, 37, 140001};
  sizes.resize(70, 5);  // more than one launch on a GPU takes
  for (const int64_t size : sizes) {
    const at::Tensor copy = dtype() == at::kFloat ? at::Tensor() : normal({size}, dtype());
    const kernels::AdamWTensors& own = ours.emplace_back(kernels::AdamWTensors{
        normal({size}), normal({size}), normal({size}), normal({size}).abs(), copy});
    plain.push_back(
        {own.weight.clone(), own.gradient, own.exp_avg.clone(), own.exp_avg_sq.clone()});
    gradients.push_back(own.gradient);
  }
  const kernels::AdamWStep step{.number = 3,
                                .lr = 0.1,
                                .beta1 = 0.8,
                                .beta2 = 0.9,
                                .eps = 0.01,
                                .weight_decay = 0.2,
                                .gradient_scale = 0.3};
  kernels::adamw(ours, step);
  reference::adamw(plain, step);
  for (size_t i = 0; i < ours.size(); ++i) {
    EXPECT_TRUE(close(ours[i].weight, plain[i].weight, 1e-6));
    EXPECT_TRUE(close(ours[i].exp_avg, plain[i].exp_avg, 1e-6));
    EXPECT_TRUE(close(ours[i].exp_avg_sq, plain[i].exp_avg_sq, 1e-6));
    EXPECT_TRUE(dtype() == at::kFloat ||
                identical(ours[i].compute_copy, ours[i].weight.to(dtype())));
  }
  EXPECT_NEAR(
      kernels::sum_of_squares(gradients).div(reference::sum_of_squares(gradients)).item<double>(),
      1, 1e-6);
}

TEST_P(Kernels, Matmul) {
  for (int i = 0; i < 60; ++i) {
    const auto size = [&] { return random.pick<int64_t>({0, 1, 2, 17, 64, 131}); };
    const auto matrix = [&](int64_t rows, int64_t columns) {
      const at::Tensor values =
          random.coin() ? strided({rows, columns}) : strided({columns, rows}).t();
      return random.coin() ? values : values.clone();
    };
    const int64_t depth = size();
    const at::Tensor a = matrix(size(), depth);
    const at::Tensor b = matrix(depth, size());
    const bool accumulate = random.coin();
    const at::Tensor out = strided({a.size(0), b.size(1)}).to(random.coin() ? at::kFloat : dtype());
    const at::Tensor expected =
        a.to(at::kDouble).mm(b.to(at::kDouble)).add(out, accumulate ? 1 : 0);
    if (!accumulate) out.fill_(NAN);
    kernels::matmul(out, a, b, accumulate ? Write::kAccumulate : Write::kOverwrite);
    EXPECT_TRUE(close(out, expected, out.scalar_type() == at::kFloat ? 5e-6 : tolerance())) << i;
  }
}

TEST_P(Kernels, MatmulOfStacks) {
  for (const int64_t count : {1, 5}) {
    const at::Tensor a = strided({count, 24, 40}, 8);
    const at::Tensor b = strided({count, 17, 40}).mT();
    for (const at::Tensor& out : {strided({count, 24, 17}), normal({count, 24, 17})}) {
      const at::Tensor product = a.to(at::kDouble).bmm(b.to(at::kDouble));
      kernels::matmul(out.fill_(NAN), a, b, Write::kOverwrite);
      kernels::matmul(out, a, b, Write::kAccumulate);
      EXPECT_TRUE(close(out, product.mul(2), tolerance()));
    }
  }
}

// The gaps hold NaN, which shows a kernel that reads them and multiplies them by zero.
TEST_P(Kernels, MatmulReadsNothingBetweenTheRowsOfAnOperand) {
  for (const int64_t depth : {1, 17, 34, 48, 64, 131}) {
    for (const int order : {0, 1, 2, 3}) {
      const at::Tensor a = order % 2 == 0 ? strided({64, depth}) : strided({depth, 64}).t();
      const at::Tensor b = order < 2 ? strided({depth, 131}) : strided({131, depth}).t();
      for (const at::Tensor& out : {a.new_empty({64, 131}), a.new_empty({131, 64}).t(),
                                    a.new_empty({64, 131}, at::kFloat)}) {
        kernels::matmul(out, a, b, Write::kOverwrite);
        EXPECT_TRUE(close(out, a.to(at::kDouble).mm(b.to(at::kDouble)), tolerance()))
            << depth << " " << order;
      }
    }
  }
}

TEST_P(Kernels, AnElementOfAProductDoesNotDependOnThreadsLayoutsOrOtherRowsAndColumns) {
  if (target() >= Target::kGpuCodeOnHost || !kernels::cpu::has_packed_gemm(dtype() != at::kFloat))
    GTEST_SKIP() << "a library multiplies these";
  const int threads = device::thread_count();
  const auto product_on = [](int count, const at::Tensor& a, const at::Tensor& b) {
    device::set_thread_count(count);
    const at::Tensor out = a.new_full({a.size(0), b.size(1)}, NAN);
    kernels::matmul(out, a, b, Write::kOverwrite);
    return out;
  };
  const auto by_columns = [](const at::Tensor& values) { return values.t().contiguous().t(); };
  for (const auto& [rows, depth, columns] : {std::tuple{101, 2503, 50},
                                             {25, 530, 4201},
                                             {2100, 64, 70},
                                             {9, 2504, 301},
                                             {2051, 3, 2064},
                                             {8, 1032, 8300}}) {
    SCOPED_TRACE(depth);
    const at::Tensor a = strided({rows, depth});
    const at::Tensor b = strided({depth, columns});
    const at::Tensor product = product_on(5, a, b);
    EXPECT_TRUE(close(product, a.to(at::kDouble).mm(b.to(at::kDouble)), tolerance()));
    EXPECT_TRUE(identical(product_on(1, a, b), product));
    EXPECT_TRUE(identical(product_on(2, by_columns(a), b), product));
    EXPECT_TRUE(identical(product_on(3, a, by_columns(b)), product));
    EXPECT_TRUE(identical(product_on(2, by_columns(a), by_columns(b)), product));
    EXPECT_TRUE(identical(product_on(2, a.slice(0, 7, 8), b), product.slice(0, 7, 8)));
    EXPECT_TRUE(identical(product_on(2, a.slice(0, 7, 8), by_columns(b)), product.slice(0, 7, 8)));
    EXPECT_TRUE(identical(product_on(2, a, b.slice(1, 3, 40)), product.slice(1, 3, 40)));
  }
  device::set_thread_count(threads);
}

TEST_P(Kernels, NormalValuesHaveTheSameBitsOnEveryTarget) {
  for (const double cutoff : {3.0, double{INFINITY}}) {
    const kernels::NormalWindow window{.key = 5,
                                       .first_index = int64_t{1} << 33,
                                       .row_stride = 1000,
                                       .std = 0.5,
                                       .cutoff = cutoff};
    const at::Tensor ours = normal({300, 333});
    const at::Tensor other = normal({300, 333});
    kernels::fill_normal(ours, window);
    reference::fill_normal(other, window);
    EXPECT_TRUE(close(ours, other, 2e-5));
    device::limit_instruction_set(device::InstructionSet::kPortable);
    const at::Tensor portable = other.cpu();
    kernels::cpu::fill_normal(portable, window);
    device::limit_instruction_set(instructions());
    EXPECT_TRUE(identical(ours.cpu(), portable));
  }
}

TEST_P(Kernels, Copies) {
  std::vector<kernels::MatrixCopy> copies;
  std::vector<at::Tensor> wholes;
  std::vector<at::Tensor> expected;
  for (int i = 0; i < 40; ++i) {
    const int64_t rows = random.between(0, 3);
    const auto width = random.pick<int64_t>({0, 1, 8, 37, 20000});
    const at::Tensor from = random.coin() ? strided({rows, width}) : at::Tensor();
    copies.push_back(
        {.to = wholes.emplace_back(normal({rows, width + 8}, dtype())).narrow(1, 0, width),
         .from = from});
    reference::copy_matrices(
        {{.to = expected.emplace_back(wholes.back().clone()).narrow(1, 0, width), .from = from}});
  }
  kernels::copy_matrices(copies);
  for (size_t i = 0; i < wholes.size(); ++i) EXPECT_TRUE(identical(wholes[i], expected[i])) << i;
}

INSTANTIATE_TEST_SUITE_P(On, Kernels, KernelTest::cases(), KernelTest::name);

TEST(Threefry, GivesThePublishedAnswers) {
  EXPECT_EQ(kernels::threefry(0, 0), 0x6b200159U);
  EXPECT_EQ(kernels::threefry(~uint64_t{0}, ~uint64_t{0}), 0x1cb996fcU);
}

}  // namespace
}  // namespace meshtrain::test
