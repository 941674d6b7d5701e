#include "trainer/step/health.h"

#include <algorithm>
#include <cmath>

namespace meshtrain::trainer {
namespace {

/// A bad weight spoils every gradient, so weights are looked at first.
std::string first_affected(const Engine& engine) {
  if (const auto name = engine.first_non_finite_weight()) {
    return concat("The first weight that is not finite is ", *name);
  }
  const std::vector<NamedNorm> norms = engine.gradient_norms();
  const auto bad =
      std::ranges::find_if(norms, [](const NamedNorm& one) { return !std::isfinite(one.norm); });
  if (bad != norms.end()) return concat("The first gradient that is not finite is ", bad->name);
  if (norms.empty()) return "No parameter is trained";
  return concat("The largest gradient is ", std::ranges::max(norms, {}, &NamedNorm::norm).name);
}

/// Returns whether the window is full.
template <class T>
bool slide(std::deque<T>& window, T newest, size_t length) {
  window.push_back(newest);
  if (window.size() > length) window.pop_front();
  return window.size() == length;
}

}  // namespace

bool StepGuard::admits(int64_t step, const StepTotals& totals) {
  if (!std::isfinite(totals.loss + totals.grad_norm)) {
    last_flaw_ = concat("a loss of ", totals.loss, " and a gradient norm of ", totals.grad_norm);
  } else if (totals.grad_norm > settings_->skip_grad_norm_above) {
    last_flaw_ =
        concat("a gradient norm of ", totals.grad_norm,
               ", above training.skip_grad_norm_above = ", settings_->skip_grad_norm_above);
  } else {
    in_a_row_ = 0;
    return true;
  }
  ++in_a_row_;
  log_.warn("step ", step, " is skipped: it has ", last_flaw_);
  return false;
}

std::optional<std::string> StepGuard::reason_to_stop(int64_t step, const Engine& engine) const {
  if (in_a_row_ < settings_->stop_after_skipped_steps) return std::nullopt;
  return concat("step ", step, " has ", last_flaw_, ", which makes ", in_a_row_,
                " skipped in a row (training.stop_after_skipped_steps). ", first_affected(engine),
                ". Try a lower optimizer.lr, from an earlier checkpoint.load_step");
}

void Symptoms::observe(const StepTotals& totals, const Engine& engine) {
  if (++steps_ == next_gradient_look_ && !told_of_zero_) {
    // It costs a pass over the gradients and a collective, so it gets rarer.
    constexpr int64_t kLongestGap = 500;
    next_gradient_look_ += std::min(steps_, kLongestGap);
    look_for_zero_gradients(engine);
  }
  if (!told_of_flat_) look_for_flat_loss(totals.loss);
  if (totals.busy_seconds.size() > 1) look_for_slow_rank(totals.busy_seconds);
}

void Symptoms::look_for_zero_gradients(const Engine& engine) {
  std::vector<std::string> zero;
  std::vector<std::string> still_zero;
  for (const auto& [name, norm] : engine.gradient_norms()) {
    if (norm != 0) continue;
    zero.push_back(name);
    if (std::ranges::count(zero_before_, name) > 0) still_zero.push_back(name);
  }
  zero_before_ = std::move(zero);
  if (still_zero.empty()) return;
  told_of_zero_ = true;
  log_.warn("the gradient of ", still_zero.front(),
            still_zero.size() > 1 ? concat(" and ", still_zero.size() - 1, " more") : "",
            " stays zero, so that part of the model does not learn");
}

void Symptoms::look_for_flat_loss(double loss) {
  constexpr size_t kSteps = 50;
  if (!slide(losses_, loss, kSteps)) return;
  const auto [lowest, highest] = std::ranges::minmax(losses_);
  const bool guesses = lowest > 0.99 * std::log(static_cast<double>(vocab_size_));
  if (!guesses && highest - lowest > 1e-5 * highest) return;
  told_of_flat_ = true;
  log_.warn("the loss stays flat: for ", kSteps, " steps it has been between ", fixed(lowest, 4),
            " and ", fixed(highest, 4), guesses ? ", no better than guessing" : "",
            ". Check optimizer.lr, its warm-up and the data");
}

void Symptoms::look_for_slow_rank(const std::vector<double>& busy_seconds) {
  constexpr size_t kSteps = 20;
  constexpr int64_t kNearlyAll = 18;
  constexpr double kMargin = 1.25;
  const auto slowest = std::ranges::max_element(busy_seconds);
  const auto rank = static_cast<int>(slowest - busy_seconds.begin());
  std::vector<double> sorted = busy_seconds;
  const auto median = sorted.begin() + ((std::ssize(sorted) - 1) / 2);
  std::ranges::nth_element(sorted, median);
  const bool lags = *slowest > kMargin * *median;
  if (!slide(laggards_, lags ? rank : -1, kSteps) || !lags) return;
  const int64_t times = std::ranges::count(laggards_, rank);
  if (times < kNearlyAll || !told_of_slow_.insert(rank).second) return;
  log_.warn("rank ", rank, " was the slowest in ", times, " of the last ", kSteps,
            " steps. In this one it worked for ", fixed(*slowest, 3), " s, and a typical rank for ",
            fixed(*median, 3), " s. Check its machine, or its share of a pipeline");
}

}  // namespace meshtrain::trainer
