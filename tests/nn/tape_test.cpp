#include "nn/tape.h"

#include <ATen/ops/empty.h>

#include "nn/linear.h"
#include "tests/support/checks.h"

namespace meshtrain::test {
namespace {

using Between = std::function<at::Tensor(const at::Tensor&)>;

/// Two products, with any ATen operation after each.
class CustomUnit final : public nn::Unit {
 public:
  CustomUnit(nn::Module& parent, Between between, Between after)
      : Unit(parent, "unit"),
        first_(*this, "first", 5, 5, nn::Init::ones()),
        second_(*this, "second", 5, 5, nn::Init::ones()),
        between_(std::move(between)),
        after_(std::move(after)) {}

  at::Tensor forward(nn::Tape& tape, const at::Tensor& stream) override {
    return after_(second_.forward(tape, between_(first_.forward(tape, stream)), stream));
  }
  [[nodiscard]] int64_t flops_per_token(int64_t /*seq_len*/) const override { return 0; }

 private:
  nn::Linear first_;
  nn::Linear second_;
  Between between_;
  Between after_;
};

void expect_autograds_result(const Between& between, const Between& after, nn::Keep keep,
                             nn::WeightGradients when) {
  Random random(1);
  nn::Model model(5);
  auto& unit = model.add_unit<CustomUnit>(between, after);
  const std::vector<nn::Parameter*> parameters = model.parameters();
  nn::Tensors weights;
  for (nn::Parameter* parameter : parameters) {
    parameter->lend_value(random.normal({5, 5}).div(2));
    parameter->lend_gradient(at::empty({5, 5}).fill_(NAN));
    weights.push_back(parameter->value().clone().requires_grad_());
  }
  const at::Tensor x = random.normal({7, 5}).requires_grad_();
  const at::Tensor grad = random.normal({7, 5});
  const at::Tensor expected = after(between(x.mm(weights[0].t())).mm(weights[1].t()).add(x));
  expected.backward(grad);

  nn::Tape tape({}, nn::Gradients::kOn);
  EXPECT_TRUE(close(tape.forward(unit, x.detach(), keep), expected, 1e-6));
  EXPECT_TRUE(close(tape.backward(grad, when), x.grad(), 1e-5));
  if (when == nn::WeightGradients::kDeferred) {
    for (nn::Parameter* parameter : parameters) parameter->lend_value({});
    tape.run_deferred_weight_gradients();
  }
  for (size_t i = 0; i < weights.size(); ++i) {
    EXPECT_TRUE(close(parameters[i]->gradient(), weights[i].grad(), 1e-5));
  }
}

// The last product may be skipped in a recomputation only if nothing follows it.
TEST(Tape, AnyOperationWorksBetweenLeavesUnderEachRecomputation) {
  const Between nothing = std::identity();
  const Between tanh = [](const at::Tensor& x) { return x.tanh(); };
  const Between in_place = [](const at::Tensor& x) { return x.mul_(3).tanh_(); };
  for (const nn::Keep keep : {nn::Keep::kEverything, nn::Keep::kCostlyOutputs, nn::Keep::kInput}) {
    for (const auto when : {nn::WeightGradients::kNow, nn::WeightGradients::kDeferred}) {
      expect_autograds_result(tanh, nothing, keep, when);
      expect_autograds_result(nothing, tanh, keep, when);
      expect_autograds_result(in_place, in_place, keep, when);
    }
  }
}

TEST(Tape, ChangingASavedTensorInPlaceIsAnError) {
  at::Tensor saved;
  const Between remember = [&](const at::Tensor& x) { return saved = x; };
  const Between spoil = [&](const at::Tensor& x) {
    saved.detach().zero_();
    return x;
  };
  nn::Model model(5);
  auto& unit = model.add_unit<CustomUnit>(remember, spoil);
  Random random(1);
  for (nn::Parameter* parameter : model.parameters()) parameter->lend_value(random.normal({5, 5}));
  nn::Tape tape({}, nn::Gradients::kOn);
  const at::Tensor out = tape.forward(unit, random.normal({2, 5}), nn::Keep::kEverything);
  EXPECT_TRUE(fails([&] { tape.backward(out, nn::WeightGradients::kNow); }, {"in place"}));
}

}  // namespace
}  // namespace meshtrain::test
