#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "diagnostics/text.h"
#include "kernels/causal_conv.h"
#include "kernels/delta_rule.h"
#include "kernels/gated_norm.h"
#include "tests/kernels/kernel_test.h"
#include "tests/support/plain_delta_net.h"

namespace meshtrain::test {
namespace {

class DeltaNetKernels : public KernelTest {
 protected:
  struct Shape {
    int64_t length, key_heads, group, key_dim, value_dim;
  };

  static at::Tensor leaf_of(const at::Tensor& x) {
    return x.cpu().to(at::kDouble).requires_grad_();
  }

  /// Returns [2, length], true at those tokens of the first sample. The second is one document that
  /// began earlier.
  static at::Tensor starts_at(int64_t length, const std::vector<int64_t>& tokens) {
    at::Tensor starts = at::zeros({2, length}, at::kBool);
    for (const int64_t token : tokens) starts[0].slice(0, token, token + 1).fill_(true);
    return starts;
  }

  static at::Tensor offsets_for(const at::Tensor& starts) {
    const at::Tensor offsets = at::empty(starts.sizes(), at::kLong);
    for (int64_t sample = 0; sample < starts.size(0); ++sample) {
      for (int64_t t = 0, offset = 100; t < starts.size(1); ++t, ++offset) {
        if (starts[sample][t].item<bool>()) offset = 0;
        offsets[sample][t].fill_(offset);
      }
    }
    return placed(offsets);
  }

  kernels::DeltaTokens draw_tokens(const Shape& shape) {
    const int64_t heads = shape.key_heads * shape.group;
    return {.heads = {.q = strided({2, shape.length, shape.key_heads, shape.key_dim}),
                      .k = strided({2, shape.length, shape.key_heads, shape.key_dim}),
                      .v = strided({2, shape.length, heads, shape.value_dim})},
            .gates = {.decay = normal({2, shape.length, heads}).sub(3).exp().neg().exp(),
                      .beta = normal({2, shape.length, heads}).mul(2).sigmoid()}};
  }

  /// Holds the results and all gradients to float64, from and to a state that is not zero.
  void expect_delta_rule(const Shape& shape, const kernels::DeltaTokens& tokens,
                         const at::Tensor& starts) {
    const auto& [q, k, v] = tokens.heads;
    const PlainDeltaTokens plain{.q = leaf_of(q),
                                 .k = leaf_of(k),
                                 .v = leaf_of(v),
                                 .log_decay = leaf_of(tokens.gates.decay.to(at::kDouble).log()),
                                 .beta = leaf_of(tokens.gates.beta),
                                 .starts = starts};
    tokens.gates.decay.masked_fill_(placed(starts).unsqueeze(2), 0);
    const at::Tensor state = normal({2, v.size(2), shape.key_dim, shape.value_dim});
    const at::Tensor grad_state = normal(state.sizes());
    const at::Tensor grad_out = strided(v.sizes().vec());
    const at::Tensor first_state = leaf_of(state);
    at::Tensor last_state = first_state;
    const at::Tensor expected = plain_delta_rule(plain, last_state);
    expected.mul(grad_out.cpu()).sum().add(last_state.mul(grad_state.cpu()).sum()).backward();

    const at::Tensor out = strided(v.sizes().vec());
    const kernels::DeltaTokens grads = draw_tokens(shape);
    const at::Tensor kept = kernels::delta_rule_forward(out, state, tokens, /*keeps_states=*/true);
    kernels::delta_rule_backward(grads, grad_state, grad_out, tokens, kept);
    EXPECT_TRUE(close(out, expected.detach(), tolerance()));
    EXPECT_TRUE(close(grads.heads.q, plain.q.grad(), tolerance()));
    EXPECT_TRUE(close(grads.heads.k, plain.k.grad(), tolerance()));
    EXPECT_TRUE(close(grads.heads.v, plain.v.grad(), tolerance()));
    // These are float32 whatever the dtype of the tokens.
    constexpr double kTolerance = 5e-6;
    EXPECT_TRUE(close(state, last_state.detach(), kTolerance));
    EXPECT_TRUE(close(grad_state, first_state.grad(), kTolerance));
    EXPECT_TRUE(close(grads.gates.decay, plain.log_decay.grad(), kTolerance));
    EXPECT_TRUE(close(grads.gates.beta, plain.beta.grad(), kTolerance));
  }
};

TEST_P(DeltaNetKernels, TheDeltaRuleAcrossChunksAndDocuments) {
  for (const Shape& shape : {Shape{1, 1, 1, 3, 5}, Shape{64, 2, 1, 16, 16}, Shape{65, 1, 3, 20, 7},
                             Shape{150, 2, 2, 9, 33}}) {
    SCOPED_TRACE(shape.length);
    expect_delta_rule(shape, draw_tokens(shape), starts_at(shape.length, {5, 6, 63, 128, 149}));
  }
}

TEST_P(DeltaNetKernels, TheDeltaRuleOverMoreChunksThanAGpuTakesAtOnce) {
  const Shape shape{1100, 1, 1, 4, 3};
  expect_delta_rule(shape, draw_tokens(shape), starts_at(shape.length, {1020}));
}

// A product of such decays underflows within a chunk, and its inverse would overflow.
TEST_P(DeltaNetKernels, TheDeltaRuleWithVeryStrongDecays) {
  const Shape shape{80, 1, 2, 8, 8};
  const kernels::DeltaTokens tokens = draw_tokens(shape);
  tokens.gates.decay.mul_(1e-9);
  expect_delta_rule(shape, tokens, starts_at(shape.length, {}));
}

// A run of one token makes the powers of a chunk's system grow as binomial coefficients do.
TEST_P(DeltaNetKernels, TheDeltaRuleWithNearlyEqualKeysAndNoDecay) {
  const Shape shape{70, 1, 1, 8, 8};
  const kernels::DeltaTokens tokens = draw_tokens(shape);
  tokens.heads.k.add_(3);
  tokens.gates.decay.fill_(1);
  tokens.gates.beta.fill_(0.9);
  expect_delta_rule(shape, tokens, starts_at(shape.length, {}));
}

TEST_P(DeltaNetKernels, TheConvolutionAfterATailAndAcrossDocuments) {
  for (const auto& [length, width, taps] :
       {std::array<int64_t, 3>{1, 5, 4}, {2, 16, 4}, {9, 3, 1}, {140, 37, 4}, {11, 300, 6}}) {
    SCOPED_TRACE(concat(length, " tokens of ", width));
    const at::Tensor starts = starts_at(length, {1, 7, 8, 128});
    const kernels::ConvInputs inputs{.x = strided({2, length, width}),
                                     .tail = normal({2, taps - 1, width}, dtype()),
                                     .taps = normal({taps, width}),
                                     .offsets = offsets_for(starts)};
    const at::Tensor x = leaf_of(inputs.x);
    const at::Tensor tail = leaf_of(inputs.tail);
    const at::Tensor weights = leaf_of(inputs.taps);
    const at::Tensor grad = normal(x.sizes(), dtype());
    const at::Tensor expected = plain_causal_conv(x, tail, weights, starts);
    expected.mul(grad.cpu()).sum().backward();

    EXPECT_TRUE(close(kernels::causal_conv_forward(inputs), expected.detach(), tolerance()));
    const at::Tensor grad_x = strided({2, length, width});
    const kernels::ConvGradients others = kernels::causal_conv_backward(grad_x, grad, inputs);
    EXPECT_TRUE(close(grad_x, x.grad(), tolerance()));
    EXPECT_TRUE(close(others.tail, tail.grad(), tolerance()));
    EXPECT_TRUE(close(others.taps, weights.grad(), tolerance()));
  }
}

TEST_P(DeltaNetKernels, TheGatedNorm) {
  for (const auto& [rows, heads, width] :
       {std::array<int64_t, 3>{1, 1, 3}, {70, 3, 21}, {5, 2, 300}}) {
    SCOPED_TRACE(width);
    const kernels::GatedNormInputs inputs{.x = strided({rows, heads * width}),
                                          .gate = strided({rows, heads * width}),
                                          .weight = normal({width}, dtype()),
                                          .eps = 0.01};
    const at::Tensor x = leaf_of(inputs.x);
    const at::Tensor gate = leaf_of(inputs.gate);
    const at::Tensor weight = leaf_of(inputs.weight);
    const at::Tensor grad = normal(x.sizes(), dtype());
    const at::Tensor expected =
        plain_gated_norm(x.view({-1, width}), gate.view({-1, width}), weight, inputs.eps)
            .view(x.sizes());
    expected.mul(grad.cpu()).sum().backward();

    EXPECT_TRUE(close(kernels::gated_norm_forward(inputs), expected.detach(), tolerance()));
    const at::Tensor grad_gate = strided({rows, heads * width});
    const kernels::GatedNormGradients others =
        kernels::gated_norm_backward(grad_gate, grad, inputs);
    EXPECT_TRUE(close(others.x, x.grad(), tolerance()));
    EXPECT_TRUE(close(grad_gate, gate.grad(), tolerance()));
    EXPECT_TRUE(close(others.weight, weight.grad(), tolerance()));
  }
}

INSTANTIATE_TEST_SUITE_P(On, DeltaNetKernels, KernelTest::cases(), KernelTest::name);

}  // namespace
}  // namespace meshtrain::test
