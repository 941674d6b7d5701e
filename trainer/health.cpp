#include "trainer/health.h"

#include <algorithm>
#include <cmath>

#include "trainer/meters.h"
#include "trainer/norms.h"

namespace meshtrain::trainer {
namespace {

std::string cause_of_skip(const ParallelModel& model, const std::string& origin) {
  if (const auto name = first_non_finite_weight(model)) {
    return concat(origin, origin.empty() ? "" : ". ", "The first weight that is not finite is ",
                  *name);
  }
  if (!origin.empty()) return origin;
  const std::vector<NamedNorm> norms = gradient_norms(model);
  const auto bad =
      std::ranges::find_if(norms, [](const NamedNorm& one) { return !std::isfinite(one.norm); });
  if (bad != norms.end()) return concat("The first gradient that is not finite is ", bad->name);
  if (norms.empty()) return "No parameter is trained";
  return concat("The largest gradient is ", std::ranges::max(norms, {}, &NamedNorm::norm).name);
}

std::optional<std::string> excess_over(const job::RecentSteps& recent, double factor,
                                       const report::Stats& stats) {
  const job::LossAndNorm typical = recent.median().value_or(job::LossAndNorm{});
  const auto excess = [&](const char* name, double value,
                          double median) -> std::optional<std::string> {
    if (median == 0 || value <= factor * median) return std::nullopt;
    return concat("a ", name, " of ", value, ", above training.skip_spike_factor = ", factor,
                  " times the recent ", median);
  };
  const auto of_loss = excess("loss", stats.loss, typical.loss);
  return of_loss ? of_loss : excess("gradient norm", stats.grad_norm, typical.grad_norm);
}

}  // namespace

HealthMonitor::HealthMonitor(job::HealthKeys keys, const ParallelModel& model, job::RunState& state,
                             const checkpoint::Checkpointer& checkpointer, Log log)
    : keys_(keys),
      model_(&model),
      state_(&state),
      checkpointer_(&checkpointer),
      log_(std::move(log)) {
  const std::vector<nn::MixtureOfExperts*> layers = nn::expert_layers(model.model());
  if (layers.empty()) return;
  const nn::RoutingRule& rule = layers.front()->router().rule();
  load_limit_ = static_cast<double>(rule.experts) / static_cast<double>(rule.top_k);
}

Verdict HealthMonitor::judge(int64_t step, const report::Stats& stats,
                             const std::string& overflow) {
  if (const auto flaw = flaw_in(stats)) {
    ++skipped_in_a_row_;
    last_flaw_ = *flaw;
    last_overflow_ = overflow;
    log_.warn("step ", step, " is skipped: it has ", *flaw, overflow.empty() ? "" : ". ", overflow);
    return {.apply = false};
  }
  skipped_in_a_row_ = 0;
  job::RecentSteps& recent = state_->recent;
  const job::LossAndNorm reading{.loss = stats.loss, .grad_norm = stats.grad_norm};
  const auto spike = recent.in_spike ? std::nullopt : recent.spike_in(reading);
  if (spike) {
    log_.warn("step ", step, " is a spike: it has ", *spike, ". ",
              hold_before_spike(step, stats.loss), "`meshtrain samples` with --step ", step,
              " shows its data");
  }
  recent.add(reading);
  return {.is_spike = spike.has_value()};
}

std::optional<std::string> HealthMonitor::flaw_in(const report::Stats& stats) const {
  if (!stats.is_finite())
    return concat("a loss of ", stats.loss, " and a gradient norm of ", stats.grad_norm);
  if (stats.grad_norm > keys_.skip_grad_norm_above) {
    return concat("a gradient norm of ", stats.grad_norm,
                  ", above training.skip_grad_norm_above = ", keys_.skip_grad_norm_above);
  }
  return excess_over(state_->recent, keys_.skip_spike_factor, stats);
}

/// Holds the last checkpoints, and returns the sentence that tells the user so.
std::string HealthMonitor::hold_before_spike(int64_t step, double loss) {
  const std::vector<int64_t>& saved = checkpointer_->latest_steps();
  if (saved.empty()) return "";
  const double level = state_->recent.loss_level().value_or(loss);
  const bool may_have_the_harm = saved.front() == step - 1 && saved.size() > 1;
  if (may_have_the_harm) state_->held.hold({.step = saved[1], .loss = level});
  state_->held.hold({.step = saved.front(), .loss = level});
  return concat("The checkpoint of step ", saved.front(), " is kept",
                may_have_the_harm ? concat(", and that of step ", saved[1],
                                           ", in case the last update did the harm. ")
                                  : ". ");
}

std::optional<std::string> HealthMonitor::reason_to_stop() const {
  if (skipped_in_a_row_ < keys_.stop_after_skipped_steps) return std::nullopt;
  return concat("step ", state_->step, " has ", last_flaw_, ", which makes ", skipped_in_a_row_,
                " skipped in a row (training.stop_after_skipped_steps). ",
                cause_of_skip(*model_, last_overflow_),
                ". Try a lower optimizer.lr, from an earlier checkpoint.load_step");
}

void HealthMonitor::look_for_symptoms(const report::Stats& stats) {
  if (++applied_steps_ == next_gradient_look_) look_for_zero_gradients();
  for (const auto& [topic, warning] : stats.warnings) warn_once(topic, warning);
  look_for_flat_loss();
  if (const auto load = stats.value(kExpertLoad)) look_for_collapsed_routing(*load);
}

void HealthMonitor::look_for_zero_gradients() {
  std::vector<std::string> zero;
  std::vector<std::string> still_zero;
  for (const auto& [name, norm] : gradient_norms(*model_)) {
    if (norm != 0) continue;
    zero.push_back(name);
    if (std::ranges::count(zero_gradients_, name) > 0) still_zero.push_back(name);
  }
  zero_gradients_ = std::move(zero);
  if (still_zero.empty()) {
    // A look costs a pass over the gradients and a collective, so the looks get rarer.
    constexpr int64_t kLongestGap = 500;
    next_gradient_look_ += std::min(applied_steps_, kLongestGap);
    return;
  }
  log_.warn("the gradient of ", still_zero.front(),
            still_zero.size() > 1 ? concat(" and ", still_zero.size() - 1, " more") : "",
            " stays zero, so that part of the model does not learn");
}

void HealthMonitor::look_for_flat_loss() {
  const job::RecentSteps& recent = state_->recent;
  if (recent.readings.size() < job::RecentSteps::kMostReadings) return;
  const auto [lowest, highest] = std::ranges::minmax(recent.readings, {}, &job::LossAndNorm::loss);
  const bool guesses = recent.only_guesses(model_->spec().model.sizes.vocab_size);
  if (highest.loss > (guesses ? 1.25 : 1 + 1e-5) * lowest.loss) return;
  warn_once("flat loss", "the loss stays flat: ", recent.range_of_losses(),
            guesses ? ", no better than guessing" : "",
            ". Check optimizer.lr, its warm-up and the data");
}

void HealthMonitor::look_for_collapsed_routing(double load) {
  constexpr int64_t kSteps = 10;
  // The threshold lies most of the way from even loads to the limit, unless that is above 8.
  const double threshold = std::min(1 + (0.8 * (load_limit_ - 1)), 8.0);
  collapsed_in_a_row_ = load_limit_ > 1 && load > threshold ? collapsed_in_a_row_ + 1 : 0;
  if (collapsed_in_a_row_ < kSteps) return;
  warn_once(
      "collapsed routing", "routing has collapsed: for ", kSteps,
      " steps expert_load has been above ", fixed(threshold, 1), ", and an expert now takes ",
      fixed(100 * load / load_limit_, 0),
      "% of its layer's tokens. If that lasts, raise moe.balance_loss or moe.bias_update_rate");
}

void HealthMonitor::look_for_slow_rank(const report::Costs& costs) {
  // One stall can make a rank the slowest over all steps of a line, so it takes several lines.
  constexpr size_t kLines = 3;
  constexpr int64_t kSteps = 20;
  constexpr double kNearlyAll = 0.9;
  constexpr double kMargin = 1.25;
  const int rank = costs.slowest_rank;
  const bool lags = costs.slowest_busy > kMargin * costs.median_busy;
  stragglers_.push_front({.steps = costs.steps.count, .rank = lags ? rank : -1});
  size_t lines = 0;
  int64_t steps = 0;
  for (; lines < kLines || steps < kSteps; ++lines) {
    if (lines == stragglers_.size()) return;
    steps += stragglers_[lines].steps;
  }
  stragglers_.resize(lines);
  const auto times = static_cast<double>(std::ranges::count(stragglers_, rank, &Straggler::rank));
  if (!lags || times < kNearlyAll * static_cast<double>(lines)) return;
  warn_once(concat("slow rank ", rank), "rank ", rank,
            " was the slowest in nearly all of the last ", steps, " steps. It now works for ",
            fixed(costs.slowest_busy, 3), " s a step, and a typical rank for ",
            fixed(costs.median_busy, 3), " s. Check its machine, ", costs.slowest_host,
            ", or its share of a pipeline");
}

}  // namespace meshtrain::trainer
