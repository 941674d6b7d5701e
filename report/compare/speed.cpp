#include "report/compare/speed.h"

#include <algorithm>
#include <cmath>

namespace meshtrain::report {
namespace {

/// Returns a field of the line of that step, if it is a positive number.
std::optional<double> positive_at(const RunLog& log, const std::string& field, int64_t step) {
  const auto series = log.series.find(field);
  if (series == log.series.end()) return std::nullopt;
  const auto point = std::ranges::lower_bound(series->second, step, {}, &Point::step);
  if (point == series->second.end() || point->step != step) return std::nullopt;
  return point->value > 0 && std::isfinite(point->value) ? std::optional(point->value)
                                                         : std::nullopt;
}

/// Returns how many steps a line covers. A log that does not say has left no step out.
double steps_of_line(const RunLog& log, size_t line) {
  const int64_t step = log.steps[line].step;
  const int64_t before = line == 0 ? step - 1 : log.steps[line - 1].step;
  return positive_at(log, "steps_timed", step).value_or(static_cast<double>(step - before));
}

/// Returns the tokens of all ranks in the `seconds` that a line covers, or 0 if they are unknown.
double tokens_of_line(const RunLog& log, size_t line, double seconds) {
  if (const auto rate = positive_at(log, "job_wps", log.steps[line].step)) return *rate * seconds;
  if (line == 0) return 0;
  const auto before = positive_at(log, "tokens_seen", log.steps[line - 1].step);
  const auto after = positive_at(log, "tokens_seen", log.steps[line].step);
  return before && after ? std::max(0.0, *after - *before) : 0;
}

}  // namespace

Speed::Speed(const RunLog& log) {
  add_intervals(log, /*without_startup=*/true);
  // A run of one or two steps has nothing better to show.
  if (intervals_.empty()) add_intervals(log, /*without_startup=*/false);
  find_job_wps();
}

void Speed::add_intervals(const RunLog& log, bool without_startup) {
  for (size_t line = 0; line < log.steps.size(); ++line) {
    const int64_t step = log.steps[line].step;
    // Another trainer's log does not mark the steps that warm up, so its first lines are left out.
    if (without_startup && line < 2 && !positive_at(log, "steps_timed", step)) continue;
    Interval interval{.steps = steps_of_line(log, line)};
    if (const auto step_seconds = positive_at(log, "step_seconds", step)) {
      interval.seconds = interval.steps * *step_seconds;
      interval.tokens = tokens_of_line(log, line, interval.seconds);
    } else {
      // Steps of equal size take times that are inverse to their rates.
      interval.seconds = interval.steps / positive_at(log, "wps", step).value_or(1);
    }
    const auto startup_tokens = positive_at(log, "startup_tokens", step);
    if (without_startup && startup_tokens) {
      const double token_share = 1 - (*startup_tokens / interval.tokens);
      const double time_share =
          1 - (positive_at(log, "startup_seconds", step).value_or(0) / interval.seconds);
      // A line that has only such steps leaves shares that are mere rounding.
      if (token_share * interval.steps < 1e-3 || time_share <= 0) continue;
      interval = {.steps = interval.steps * token_share,
                  .seconds = interval.seconds * time_share,
                  .tokens = interval.tokens * token_share,
                  .rate_factor = token_share / time_share,
                  .time_factor = time_share / token_share};
    }
    intervals_.emplace(step, interval);
  }
}

void Speed::find_job_wps() {
  double tokens = 0;
  double seconds = 0;
  int64_t lines = 0;
  for (const auto& [step, interval] : intervals_) {
    if (interval.tokens == 0) continue;
    tokens += interval.tokens;
    seconds += interval.seconds;
    ++lines;
  }
  if (lines == 0) return;
  const double mean = tokens / seconds;
  job_wps = mean;
  if (lines == 1) return;
  double variance = 0;
  for (const auto& [step, interval] : intervals_) {
    if (interval.tokens == 0) continue;
    const double deviation = (interval.tokens / interval.seconds) - mean;
    variance += deviation * deviation * interval.seconds / seconds;
  }
  job_wps_spread =
      std::sqrt(variance * static_cast<double>(lines) / static_cast<double>(lines - 1));
}

std::optional<double> Speed::mean_rate(const Series& rate) const {
  double sum = 0;
  double seconds = 0;
  for (const auto& [step, value] : rate) {
    const auto found = intervals_.find(step);
    if (found == intervals_.end() || !std::isfinite(value)) continue;
    sum += value * found->second.rate_factor * found->second.seconds;
    seconds += found->second.seconds;
  }
  return seconds > 0 ? std::optional(sum / seconds) : std::nullopt;
}

std::optional<double> Speed::mean_time(const Series& seconds) const {
  double sum = 0;
  for (const auto& [step, value] : seconds) {
    const auto found = intervals_.find(step);
    if (found != intervals_.end() && std::isfinite(value))
      sum += value * found->second.time_factor * found->second.steps;
  }
  // A part that some lines lack, after a change of mesh, took no time in their steps.
  double steps = 0;
  for (const auto& [step, interval] : intervals_) steps += interval.steps;
  return steps > 0 && !seconds.empty() ? std::optional(sum / steps) : std::nullopt;
}

Series training_seconds(const RunLog& log) {
  Series totals;
  double total = 0;
  for (size_t line = 0; line < log.steps.size(); ++line) {
    const int64_t step = log.steps[line].step;
    if (const auto step_seconds = positive_at(log, "step_seconds", step)) {
      total += *step_seconds * steps_of_line(log, line);
      totals.push_back({.step = step, .value = total});
    }
  }
  return totals;
}

}  // namespace meshtrain::report
