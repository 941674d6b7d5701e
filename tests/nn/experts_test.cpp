#include <ATen/ops/zeros.h>

#include "nn/mixture_of_experts.h"
#include "tests/support/checks.h"

namespace meshtrain::test {
namespace {

struct SparseUnit final : nn::Unit {
  using Unit::Unit;

  at::Tensor forward(nn::Tape& tape, const at::Tensor& stream) override {
    return layer.forward(tape, stream, [&] { return stream; });
  }

  nn::MixtureOfExperts layer{*this, "moe", {.experts = 5, .top_k = 2}, 6, 4, {}, {}};
};

struct OneLayer {
  explicit OneLayer(nn::MicroBatch batch = {.tokens = at::zeros({2, 8}, at::kLong)})
      : tape(std::move(batch), nn::Gradients::kOn) {
    for (nn::Parameter* parameter : model.parameters()) {
      parameter->lend_value(random.normal(parameter->shape()));
      parameter->lend_gradient(at::zeros(parameter->shape()));
    }
    model.buffers().at(0)->lend_value(bias);
    model.buffers().at(0)->lend_statistics(counts);
    unit.layer.set_balancing({.loss = 0.5}, 1);
  }

  Random random{3};
  nn::Model model{6};
  SparseUnit& unit = model.add_unit<SparseUnit>("block");
  at::Tensor bias = at::zeros({5});
  at::Tensor counts = at::zeros({5}, at::kDouble);
  at::Tensor x = random.normal({16, 6});
  nn::Tape tape;
};

TEST(ExpertLayer, ARecomputationRoutesAsTheFirstRunDidAndCountsNothing) {
  OneLayer kept;
  kept.tape.forward(kept.unit, kept.x, nn::Keep::kEverything);
  const at::Tensor expected = kept.tape.backward(kept.x, nn::WeightGradients::kNow);
  for (const nn::Keep keep : {nn::Keep::kInput, nn::Keep::kCostlyOutputs}) {
    OneLayer again;
    again.tape.forward(again.unit, again.x, keep);
    again.bias[4].fill_(10);  // as a rounding might, it would turn the choices
    EXPECT_TRUE(identical(again.tape.backward(again.x, nn::WeightGradients::kNow), expected));
    EXPECT_TRUE(identical(again.counts, kept.counts));
  }
  EXPECT_EQ(kept.counts.sum().item<double>(), 16 * 2);
}

TEST(ExpertLayer, ASampleWithoutTargetsAddsNoBalanceLoss) {
  const at::Tensor ids = at::zeros({2, 8}, at::kLong);
  const auto loss_with_masked = [&](const std::vector<int>& samples) {
    const at::Tensor targets = ids.clone();
    for (const int sample : samples) targets[sample].fill_(nn::kNoTarget);
    OneLayer layer({.tokens = ids, .targets = targets});
    layer.tape.forward(layer.unit, layer.x, nn::Keep::kEverything);
    return layer.tape.loss_terms().at("balance_loss").item<double>();
  };
  EXPECT_EQ(loss_with_masked({0, 1}), 0);
  EXPECT_NEAR(loss_with_masked({0}) + loss_with_masked({1}), loss_with_masked({}), 1e-5);
  EXPECT_GT(loss_with_masked({}), 16 * 0.9);
}

}  // namespace
}  // namespace meshtrain::test
