#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <vector>

#include "nn/autograd.h"
#include "nn/micro_batch.h"
#include "nn/model.h"

namespace meshtrain::nn {

/// What a unit keeps between forward and backward.
enum class Keep : uint8_t {
  kEverything,
  kCostlyOutputs,  ///< those of matrix products and attention; the rest is recomputed
  kInput,
};

enum class Gradients : uint8_t { kOff, kOn };
enum class WeightGradients : uint8_t { kNow, kDeferred };

/// One micro-batch's way through consecutive units, with all that its backward needs.
class Tape {
 public:
  Tape(MicroBatch batch, Gradients gradients) : batch_(std::move(batch)), gradients_(gradients) {}
  // Leaves hold on to its address.
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;
  ~Tape() = default;

  // For the executor.

  at::Tensor forward(Unit& unit, const at::Tensor& input, Keep keep);
  /// Of the last unit that has not had its backward. Returns the gradient of its input.
  at::Tensor backward(const at::Tensor& grad_output, WeightGradients when);
  /// Of the unit that has waited longest.
  void run_deferred_weight_gradients();
  /// A float64 scalar: the sum over the tokens. Undefined until the head has run.
  [[nodiscard]] const at::Tensor& loss() const { return loss_; }

  // For leaves.

  [[nodiscard]] const MicroBatch& batch() const { return batch_; }
  [[nodiscard]] bool wants_gradients() const { return gradients_ == Gradients::kOn; }
  /// In backward. The job runs now or later, and must not read weights.
  void queue_weight_gradient(std::function<void()> job);
  /// In forward: `compute()`, unless this is a recomputation that can do without it.
  Tensors costly(c10::function_ref<Tensors()> compute);
  /// Ends the model. `grad_hidden` is the gradient of `loss` by `hidden`.
  void set_loss(at::Tensor loss, const at::Tensor& hidden, at::Tensor grad_hidden);

 private:
  struct CostlyResult {
    Tensors tensors;  ///< empty if it is to be recomputed
    int64_t version;
  };
  struct UnitRun {
    Unit* unit;
    Keep keep;
    at::Tensor input;
    at::Tensor output;  ///< undefined until autograd has seen the unit
    std::deque<CostlyResult> costly;
  };
  enum class Phase : uint8_t { kPlain, kBeforeRecomputation, kRecomputation };

  at::Tensor run_with_autograd(UnitRun& run);
  at::Tensor run_for_recomputation(UnitRun& run);

  MicroBatch batch_;
  Gradients gradients_;
  std::vector<UnitRun> runs_;
  Phase phase_ = Phase::kPlain;
  WeightGradients weight_gradients_ = WeightGradients::kNow;
  std::deque<std::vector<std::function<void()>>> deferred_;
  at::Tensor loss_;
  at::Tensor grad_of_hidden_;
};

}  // namespace meshtrain::nn
