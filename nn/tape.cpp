#include "nn/tape.h"

#include <c10/core/GradMode.h>

namespace meshtrain::nn {

at::Tensor Tape::forward(Unit& unit, const at::Tensor& input, Keep keep) {
  if (!wants_gradients()) {
    const c10::NoGradGuard no_grad;
    return unit.forward(*this, input);
  }
  UnitRun& run = runs_.emplace_back(UnitRun{.unit = &unit, .keep = keep, .input = input});
  return keep == Keep::kEverything ? run_with_autograd(run) : run_for_recomputation(run);
}

at::Tensor Tape::run_with_autograd(UnitRun& run) {
  const c10::AutoGradMode with_grad(true);
  if (run.input.defined()) run.input = run.input.tensor_data().requires_grad_();
  const at::Tensor output = run.unit->forward(*this, run.input);
  if (!output.defined()) return {};
  run.output = output;
  return output.tensor_data();
}

at::Tensor Tape::run_for_recomputation(UnitRun& run) {
  const c10::NoGradGuard no_grad;
  phase_ = Phase::kBeforeRecomputation;
  at::Tensor output = run.unit->forward(*this, run.input);
  phase_ = Phase::kPlain;
  for (auto& [tensors, version] : run.costly) {
    if (tensors.empty()) continue;
    const bool unchanged = tensors.front()._version() == version;
    if (unchanged && tensors.size() == 1 && tensors.front().is_same(output)) {
      // Backward never reads a unit's own output, so a tensor of the right shape will do.
      tensors = {output.new_zeros({}).expand(output.sizes())};
    } else if (!unchanged || run.keep == Keep::kInput) {
      tensors.clear();
    }
  }
  return output;
}

at::Tensor Tape::backward(const at::Tensor& grad_output, WeightGradients when) {
  UnitRun& run = runs_.back();
  if (run.keep != Keep::kEverything) {
    phase_ = Phase::kRecomputation;
    run_with_autograd(run);
    phase_ = Phase::kPlain;
  }
  weight_gradients_ = when;
  if (when == WeightGradients::kDeferred) deferred_.emplace_back();
  backpropagate({run.output},
                {grad_output.defined() ? grad_output : std::exchange(grad_of_hidden_, {})});
  at::Tensor grad_input = run.input.defined() ? run.input.grad() : at::Tensor();
  runs_.pop_back();
  return grad_input;
}

void Tape::run_deferred_weight_gradients() {
  for (auto& job : deferred_.front()) std::exchange(job, nullptr)();
  deferred_.pop_front();
}

void Tape::queue_weight_gradient(std::function<void()> job) {
  if (weight_gradients_ == WeightGradients::kDeferred) {
    deferred_.back().push_back(std::move(job));
  } else {
    job();
  }
}

Tensors Tape::costly(c10::function_ref<Tensors()> compute) {
  if (phase_ == Phase::kPlain) return compute();
  UnitRun& run = runs_.back();
  if (phase_ == Phase::kRecomputation) {
    Tensors kept = std::move(run.costly.at(0).tensors);
    run.costly.pop_front();
    if (kept.empty()) kept = compute();
    return kept;
  }
  // Until the unit returns, the latest result may turn out to be its output.
  if (run.keep == Keep::kInput && !run.costly.empty()) run.costly.back().tensors.clear();
  Tensors result = compute();
  run.costly.push_back({.tensors = result, .version = result.front()._version()});
  return result;
}

void Tape::set_loss(at::Tensor loss, const at::Tensor& hidden, at::Tensor grad_hidden) {
  loss_ = std::move(loss);
  if (!wants_gradients()) return;
  TORCH_CHECK(runs_.back().keep == Keep::kEverything, "the head cannot be recomputed");
  runs_.back().output = hidden;
  grad_of_hidden_ = std::move(grad_hidden);
}

}  // namespace meshtrain::nn
