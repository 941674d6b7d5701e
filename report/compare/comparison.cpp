#include "report/compare/comparison.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <span>

#include "report/compare/measures.h"

namespace meshtrain::report {
namespace {

/// Keeps the larger difference, where a NaN counts as larger than any number.
void keep_worst(std::optional<double>& worst, double difference) {
  if (!worst || std::isnan(difference) || difference > *worst) worst = difference;
}

bool have_other_bits(std::optional<double> ours, std::optional<double> theirs) {
  return ours && theirs && ours != theirs && !(std::isnan(*ours) && std::isnan(*theirs));
}

/// Validation losses are compared apart from the steps, since one may have a line to itself.
void compare_validation(const Series& ours, const Series& first, RunSummary& summary) {
  for (const auto& [step, value] : ours) {
    const auto other = std::ranges::lower_bound(first, step, {}, &Point::step);
    if (other != first.end() && other->step == step && have_other_bits(value, other->value))
      summary.first_different_step = std::min(step, summary.first_different_step.value_or(step));
  }
}

/// Returns whether the step is within the tolerance.
bool compare_step(const LoggedStep& ours, const LoggedStep& first, double tolerance,
                  RunSummary& summary) {
  const double loss = std::abs(ours.loss.value_or(NAN) - first.loss.value_or(NAN));
  summary.loss_differences.push_back({.step = ours.step, .value = loss});
  keep_worst(summary.worst_loss_difference, loss);
  double norm = 0;
  if (ours.grad_norm && first.grad_norm) {
    if (*ours.grad_norm != *first.grad_norm)
      norm = std::abs((*ours.grad_norm / *first.grad_norm) - 1);
    keep_worst(summary.worst_grad_norm_difference, norm);
  }
  if (!summary.first_different_step &&
      (have_other_bits(ours.loss, first.loss) || have_other_bits(ours.grad_norm, first.grad_norm)))
    summary.first_different_step = ours.step;
  return loss <= tolerance && norm <= tolerance;
}

RunSummary summarize(RunLog log, const RunLog& baseline, double tolerance) {
  const std::vector<LoggedStep>& first = baseline.steps;
  RunSummary summary{.speed = Speed(log)};
  for (const auto& [step, gib] : log.values_of("memory_gib")) {
    if (!std::isfinite(gib) || gib < summary.memory_gib.value_or(0)) continue;
    summary.memory_gib = gib;
    summary.peak_memory_step = step;
  }
  for (const LoggedStep& ours : log.steps) {
    bool within = std::isfinite(ours.loss.value_or(0) + ours.grad_norm.value_or(0));
    const auto other = std::ranges::lower_bound(first, ours.step, {}, &LoggedStep::step);
    if (other != first.end() && other->step == ours.step) {
      within = compare_step(ours, *other, tolerance, summary) && within;
    }
    if (!within && !summary.first_step_beyond) summary.first_step_beyond = ours.step;
  }
  compare_validation(log.values_of("val_loss"), baseline.values_of("val_loss"), summary);
  for (const Point& shared : summary.loss_differences) {
    if (shared.step < summary.first_different_step.value_or(INT64_MAX))
      summary.last_same_step = shared.step;
  }
  const auto recent = std::span(log.steps).last((log.steps.size() + 9) / 10);
  for (const LoggedStep& ours : recent) {
    summary.recent_loss = summary.recent_loss.value_or(0) +
                          (ours.loss.value_or(NAN) / static_cast<double>(recent.size()));
  }
  summary.log = std::move(log);
  return summary;
}

/// Rounding can send a token that is near a tie to another expert.
constexpr double kRoutingTolerance = 5e-3;

bool routes_tokens(const RunLog& log) {
  return log.config && log.config->get<int64_t>("model.num_experts") > 0;
}

bool used_bfloat16(const RunLog& log) {
  return log.config &&
         log.config->get<std::string>("training.mixed_precision_param") == "bfloat16" &&
         log.config->get<std::string>("debug.cpu_bfloat16") != "off";
}

/// Without their configs, runs that disagree and have validation losses count as an ablation.
Comparison::Kind kind_of(const Comparison& comparison) {
  if (comparison.runs.size() == 1) return Comparison::Kind::kReport;
  const bool has_configs = std::ranges::all_of(
      comparison.runs, [](const RunSummary& run) { return run.log.config.has_value(); });
  const auto matters = [](const DifferingKey& differing) {
    return !differing.is_location && changes_training(differing.key);
  };
  const bool differ = std::ranges::any_of(comparison.differing_keys, matters) ||
                      (!has_configs && comparison.ranks_by_validation() &&
                       !std::ranges::all_of(comparison.runs, &RunSummary::agrees));
  return differ && !comparison.is_bit_identical() ? Comparison::Kind::kAblation
                                                  : Comparison::Kind::kParity;
}

std::optional<size_t> fastest_that_passes(const std::vector<RunSummary>& runs) {
  // The first run always agrees with itself, so it wins only against another that agrees.
  if (runs.size() > 1 && std::ranges::count_if(runs, &RunSummary::passes) < 2) return std::nullopt;
  const auto pace = [](const RunSummary& run) {
    return run.passes() ? run.speed.job_wps.value_or(0) : 0;
  };
  const auto best = std::ranges::max_element(runs, {}, pace);
  return pace(*best) > 0 ? std::optional<size_t>(best - runs.begin()) : std::nullopt;
}

}  // namespace

bool changes_training(const std::string& key) {
  if (key == "debug.seed" || key == "debug.dropout" || key.starts_with("checkpoint.initial_load"))
    return true;
  if (key == kBuild || key == kValidationData || key == kTaskData) return false;
  constexpr std::array kOfExecution{"parallelism.",
                                    "activation_checkpoint.",
                                    "checkpoint.",
                                    "comm.",
                                    "debug.",
                                    "job.",
                                    "metrics.",
                                    "profiling.",
                                    "validation.",
                                    "model.attention_backend",
                                    "training.bitwise",
                                    "training.local_batch_size",
                                    "training.stop_after_skipped_steps",
                                    "training.token_cache"};
  return std::ranges::none_of(kOfExecution,
                              [&](const char* start) { return key.starts_with(start); });
}

bool Comparison::passes() const {
  if (has_failure()) return false;
  return runs.size() == 1 ? !runs[0].log.series.empty()
                          : std::ranges::all_of(runs, &RunSummary::passes);
}

bool Comparison::ranks_by_validation() const {
  return std::ranges::all_of(
      runs, [](const RunSummary& run) { return run.log.series.contains("val_loss"); });
}

double Comparison::score_of(const RunSummary& run) const {
  return (ranks_by_validation() ? run.log.last_of("val_loss") : run.recent_loss).value_or(NAN);
}

bool Comparison::is_bit_identical() const {
  return !runs.empty() && std::ranges::all_of(runs, [](const RunSummary& run) {
    return run.last_same_step && !run.first_different_step;
  });
}

std::vector<std::string> Comparison::short_names() const {
  std::vector<std::string> names;
  names.reserve(runs.size());
  for (const RunSummary& run : runs)
    names.push_back(printable((io::Path(run.log.name) / "").parent_path().filename().string()));
  if (std::set(names.begin(), names.end()).size() == names.size()) return names;
  for (size_t run = 0; run < names.size(); ++run) names[run] = printable(runs[run].log.name);
  return names;
}

Comparison compare_runs(std::vector<RunLog> logs, std::optional<double> tolerance) {
  double by_dtype =
      std::ranges::any_of(logs, routes_tokens) ? kRoutingTolerance : kFloat32Tolerance;
  if (std::ranges::any_of(logs, used_bfloat16)) by_dtype = kBfloat16Tolerance;
  Comparison comparison{.tolerance = tolerance.value_or(by_dtype)};
  std::vector<size_t> places;
  for (size_t place = 0; place < logs.size(); ++place) {
    if (logs[place].failure) {
      comparison.failed.push_back({.log = logs[place], .place_given = place});
    } else {
      places.push_back(place);
    }
  }
  std::erase_if(logs, [](const RunLog& log) { return log.failure.has_value(); });
  if (logs.empty()) return comparison;
  comparison.differing_keys = differing_keys(logs);
  const RunLog first{.steps = logs.at(0).steps,
                     .series = {{"val_loss", logs[0].values_of("val_loss")}}};
  const int64_t longest = std::ranges::max_element(logs, {}, &RunLog::last_step)->last_step();
  for (RunLog& log : logs) {
    RunSummary& run =
        comparison.runs.emplace_back(summarize(std::move(log), first, comparison.tolerance));
    run.expected_steps = std::max(longest, run.log.planned_steps());
    run.place_given = places[comparison.runs.size() - 1];
  }
  comparison.fastest = fastest_that_passes(comparison.runs);
  comparison.kind = kind_of(comparison);
  comparison.order.resize(comparison.runs.size());
  std::iota(comparison.order.begin(), comparison.order.end(), 0);
  if (comparison.kind != Comparison::Kind::kAblation) return comparison;
  std::vector<const RunLog*> all(comparison.runs.size());
  std::ranges::transform(comparison.runs, all.begin(),
                         [](const RunSummary& run) { return &run.log; });
  comparison.why_unranked = why_losses_are_unlike(all, comparison.ranks_by_validation());
  if (!comparison.is_ranked()) return comparison;
  std::ranges::stable_sort(comparison.order, {}, [&](size_t run) {
    const double score = comparison.score_of(comparison.runs[run]);
    return std::isnan(score) ? HUGE_VAL : score;
  });
  return comparison;
}

}  // namespace meshtrain::report
