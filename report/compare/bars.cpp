#include "report/compare/bars.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>

#include "report/compare/breakdown.h"

namespace meshtrain::report {
namespace {

/// Returns a colour of Paul Tol's muted scheme, which has enough for all parts of a step.
const char* color_of_kind(size_t index) {
  constexpr std::array kColors{"#332288", "#88ccee", "#44aa99", "#ddcc77", "#cc6677", "#117733",
                               "#aa4499", "#999933", "#882255", "#ee8866", "#bbbbbb", "#666666"};
  return kColors.at(index % kColors.size());
}

/// Spells an amount with three digits, whatever its size.
std::string with_unit(double amount, const char* unit) {
  return (amount >= 1000 ? fixed(amount, 0) : concat(std::setprecision(3), amount)) + " " + unit;
}

/// All bars have one scale, on which the longest fills the width.
Html draw_bars(const Comparison& comparison, const std::vector<Breakdown>& breakdowns,
               const char* title, const char* unit) {
  if (breakdowns.empty()) return {};
  const std::vector<std::string> kinds = kinds_of(breakdowns);
  const std::vector<std::string> names = comparison.short_names();
  const double longest = std::ranges::max_element(breakdowns, {}, &Breakdown::total)->total();
  Html bars;
  for (const Breakdown& bar : breakdowns) {
    Html segments;
    for (size_t kind = 0; kind < kinds.size(); ++kind) {
      const double amount = bar.amount_of(kinds[kind]);
      if (amount == 0) continue;
      segments +=
          fill("segment", {{"color", color_of_kind(kind)},
                           {"width", fixed(100 * amount / longest, 2)},
                           {"label", concat(kinds[kind], ": ", with_unit(amount, unit), ", ",
                                            fixed(100 * amount / bar.total(), 1), "%")}});
    }
    const std::string name = bar.stage ? concat("stage ", bar.stage.value_or(0)) : names[bar.run];
    bars += fill("bar", {{"level", bar.stage ? "stage" : "run"},
                         {"name", name},
                         {"segments", segments},
                         {"total", with_unit(bar.total(), unit)}});
  }
  Html entries;
  for (size_t kind = 0; kind < kinds.size(); ++kind)
    entries += fill("legend_entry", {{"color", color_of_kind(kind)}, {"label", kinds[kind]}});
  return fill(
      "bars",
      {{"title", title}, {"bars", bars}, {"legend", fill("legend", {{"entries", entries}})}});
}

}  // namespace

Html draw_breakdowns(const Comparison& comparison) {
  Html figures =
      draw_bars(comparison, step_seconds_by_part(comparison), "Where a step's time goes", "s");
  figures += draw_bars(comparison, peak_gib_by_kind(comparison), "Peak memory by kind", "GiB");
  return figures.markup.empty() ? Html() : fill("breakdowns", {{"figures", figures}});
}

}  // namespace meshtrain::report
