#include "report/compare/breakdown.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>

#include "diagnostics/text.h"

namespace meshtrain::report {
namespace {

/// Reduces the series of one kind to its amount.
using Amount = std::function<std::optional<double>(const RunSummary&, const Series&)>;

Breakdown breakdown_of(const Comparison& comparison, size_t run, std::optional<int> stage,
                       const std::string& family, const Amount& amount) {
  const RunSummary& summary = comparison.runs[run];
  const std::string prefix = stage ? concat("stage/", *stage, "/", family) : family;
  Breakdown breakdown{.run = run, .stage = stage};
  for (auto field = summary.log.series.lower_bound(prefix);
       field != summary.log.series.end() && field->first.starts_with(prefix); ++field) {
    const std::optional<double> value = amount(summary, field->second);
    if (value && *value >= 0 && std::isfinite(*value))
      breakdown.amounts.emplace_back(field->first.substr(prefix.size()), *value);
  }
  return breakdown;
}

std::vector<Breakdown> breakdowns_of(const Comparison& comparison, const std::string& family,
                                     const Amount& amount) {
  std::vector<Breakdown> all;
  for (const size_t run : comparison.order) {
    for (std::optional<int> stage;; stage = stage.value_or(-1) + 1) {
      Breakdown breakdown = breakdown_of(comparison, run, stage, family, amount);
      if (breakdown.total() == 0) break;
      all.push_back(std::move(breakdown));
    }
  }
  return all;
}

}  // namespace

double Breakdown::total() const {
  double sum = 0;
  for (const auto& [kind, amount] : amounts) sum += amount;
  return sum;
}

double Breakdown::amount_of(const std::string& kind) const {
  const auto found = std::ranges::find(amounts, kind, &std::pair<std::string, double>::first);
  return found == amounts.end() ? 0 : found->second;
}

std::vector<Breakdown> step_seconds_by_part(const Comparison& comparison) {
  return breakdowns_of(comparison, "seconds/", [](const RunSummary& run, const Series& seconds) {
    return run.speed.mean_time(seconds);
  });
}

std::vector<Breakdown> peak_gib_by_kind(const Comparison& comparison) {
  // The kinds are taken from one line, so that they add up to the peak.
  return breakdowns_of(comparison, "memory_gib/", [](const RunSummary& run, const Series& gib) {
    const auto at_peak = std::ranges::lower_bound(gib, run.peak_memory_step, {}, &Point::step);
    const bool has_it = at_peak != gib.end() && at_peak->step == run.peak_memory_step;
    return has_it ? std::optional(at_peak->value) : std::nullopt;
  });
}

std::vector<std::string> kinds_of(const std::vector<Breakdown>& breakdowns) {
  constexpr std::array<std::string_view, 16> kOrder{
      "weights", "gradients", "compute", "optimizer", "activations", "runtime", "data", "fsdp",
      "ddp",     "tp",        "cp",      "ep",        "pp",          "bubble",  "sync", "other"};
  std::vector<std::string> kinds;
  for (const Breakdown& breakdown : breakdowns) {
    for (const auto& [kind, amount] : breakdown.amounts) kinds.push_back(kind);
  }
  std::ranges::sort(kinds);
  kinds.erase(std::ranges::unique(kinds).begin(), kinds.end());
  std::ranges::stable_sort(
      kinds, {}, [&](const std::string& kind) { return std::ranges::find(kOrder, kind); });
  return kinds;
}

}  // namespace meshtrain::report
