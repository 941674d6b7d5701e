#include "report/compare/charts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <span>

namespace meshtrain::report {
namespace {

// The edges of the area that the lines fill. The parts of a plot in page.html have the same.
constexpr double kLeft = 64;
constexpr double kRight = 548;
constexpr double kTop = 10;
constexpr double kBottom = 214;

Series only_finite(Series series) {
  std::erase_if(series, [](const Point& point) { return !(std::abs(point.value) < 1e300); });
  return series;
}

/// Downsamples to each bin's min and max, so that spikes remain.
Series thinned(Series series, size_t bins) {
  if (series.size() <= 2 * bins) return series;
  Series kept;
  for (size_t bin = 0; bin < bins; ++bin) {
    const size_t begin = series.size() * bin / bins;
    const auto part = std::span(series).subspan(begin, (series.size() * (bin + 1) / bins) - begin);
    const auto [low, high] = std::ranges::minmax_element(part, {}, &Point::value);
    kept.insert(kept.end(), {*std::min(low, high), *std::max(low, high)});
  }
  return kept;
}

/// The mean over `reach` points to either side. The window is centred, and so does not lag. It
/// narrows at the start, where a loss falls fast.
Series smoothed(const Series& series, size_t reach) {
  constexpr size_t kMostPoints = 150;
  const size_t count = std::min(kMostPoints, series.size());
  Series result;
  for (size_t i = 0; i < count; ++i) {
    const size_t middle = (series.size() - 1) * i / (count - 1);
    const size_t begin = middle - std::min(reach, middle);
    const size_t end = std::min(series.size(), (2 * middle) - begin + 1);
    double sum = 0;
    for (size_t j = begin; j < end; ++j) sum += series[j].value;
    result.push_back(
        {.step = series[middle].step, .value = sum / static_cast<double>(end - begin)});
  }
  return result;
}

/// The range of values that one axis of a plot shows.
struct Scale {
  void include(double value) {
    low = std::min(low, value);
    high = std::max(high, value);
  }
  /// Returns round values within the range, at least `finest` apart.
  [[nodiscard]] std::vector<double> ticks(double finest) const {
    const double rough = std::max(finest, (high - low) / 5);
    double step = std::pow(10, std::floor(std::log10(rough)));
    for (const double factor : {2.0, 2.5, 2.0}) step *= step < rough ? factor : 1;
    std::vector<double> values;
    for (int i = 0; i < 8; ++i) {
      const double value = (std::ceil(low / step) + i) * step;
      if (value <= high) values.push_back(value + 0.0);  // the sum turns -0 into 0
    }
    return values;
  }
  [[nodiscard]] std::string place(double value, double from, double to) const {
    return fixed(std::lerp(from, to, high > low ? (value - low) / (high - low) : 0.5), 1);
  }

  double low = std::numeric_limits<double>::infinity();
  double high = -low;
};

/// Spells a value as in "2,500", "1.5M" and "3e-05".
std::string tick_label(double value) {
  for (const auto& [size, suffix] : {std::pair(1e12, "T"), {1e9, "B"}, {1e6, "M"}}) {
    if (std::abs(value) >= size) return concat(value / size, suffix);
  }
  return std::abs(value) >= 1000 && value == std::round(value) ? with_commas(std::llround(value))
                                                               : concat(value);
}

/// A step that logged no value of the axis takes that of the step before it.
double x_of(const XAxis& axis, size_t run, int64_t step) {
  if (axis.by_run.empty()) return static_cast<double>(step);
  const Series& known = axis.by_run[run];
  const auto after = std::ranges::upper_bound(known, step, {}, &Point::step);
  return after == known.begin() ? 0 : std::prev(after)->value;
}

/// A line as it is drawn at one smoothing, which is its class.
struct Stroke {
  const Line* line;
  const char* smoothing;
  Series points;
};

std::vector<Stroke> strokes_of(const Chart& chart) {
  constexpr size_t kFewestToSmooth = 10;
  std::vector<Stroke> strokes;
  for (const Line& line : chart.lines) {
    const Series points = only_finite(line.points);
    const bool smooths = chart.is_noisy && points.size() >= kFewestToSmooth;
    if (!points.empty())
      strokes.push_back({&line, smooths ? "raw" : "plain", thinned(points, chart.bins)});
    if (!smooths) continue;
    strokes.push_back({&line, "light", smoothed(points, 1 + (points.size() / 100))});
    strokes.push_back({&line, "strong", smoothed(points, 3 + (points.size() / 20))});
  }
  return strokes;
}

Html draw_grid(const Chart& chart, const XAxis& along, const Scale& x, const Scale& y) {
  Html svg;
  for (const double tick : y.ticks(chart.limit ? 1 : 1e-4 * std::max(1e-30, std::abs(y.high)))) {
    const std::string at = y.place(tick, kBottom, kTop);
    svg += fill("level", {{"kind", "grid"}, {"y", at}});
    svg += fill("y_tick", {{"y", at}, {"label", (chart.limit ? "1e" : "") + tick_label(tick)}});
  }
  for (const double tick : x.ticks(along.id == "time" ? 1e-3 : 1))
    svg += fill("x_tick", {{"x", x.place(tick, kLeft, kRight)}, {"label", tick_label(tick)}});
  svg += fill("x_unit", {{"unit", along.unit}});
  if (chart.limit)
    svg += fill("level", {{"kind", "limit"}, {"y", y.place(*chart.limit, kBottom, kTop)}});
  for (const auto& [step, what, is_stage, run] : chart.events) {
    const double value = x_of(along, run, step);
    if (value < x.low || value > x.high) continue;
    svg += fill("marker", {{"kind", is_stage ? "stage" : "spike"},
                           {"x", x.place(value, kLeft, kRight)},
                           {"label", concat("step ", step, ": ", what)}});
  }
  return svg;
}

Html draw_along(const Chart& chart, const std::vector<Stroke>& strokes, const XAxis& along) {
  Scale x;
  Scale y;
  for (const Stroke& stroke : strokes) {
    for (const auto& [step, value] : stroke.points) {
      x.include(x_of(along, stroke.line->run, step));
      y.include(value);
    }
  }
  if (chart.from_zero || chart.limit) y.include(chart.limit.value_or(0));
  y.include(y.high + ((y.high - y.low) / 20));
  Html paths;
  for (const auto& [line, smoothing, points] : strokes) {
    Html moves;
    for (const auto& [step, value] : points) {
      moves.markup += (moves.markup.empty() ? "M" : "L") +
                      x.place(x_of(along, line->run, step), kLeft, kRight) + " " +
                      y.place(value, kBottom, kTop);
    }
    if (points.size() == 1) moves.markup += "h0";
    paths += fill("path", {{"kind", concat(smoothing, points.size() == 1 ? " dot" : "")},
                           {"color", line->color},
                           {"dashes", line->is_dashed ? concat("7 ", 8 * line->run) : "none"},
                           {"moves", moves},
                           {"label", line->label}});
  }
  return fill("plot", {{"axis", along.id},
                       {"title", chart.title},
                       {"grid", draw_grid(chart, along, x, y)},
                       {"paths", paths}});
}

/// The legend of many lines names only some, which are evenly spaced.
Html legend_of(const std::vector<Line>& lines) {
  constexpr size_t kMostNamed = 8;
  const size_t count = std::min(kMostNamed, lines.size());
  Html entries;
  for (size_t i = 0; i < count; ++i) {
    const Line& line = lines[count == 1 ? 0 : (lines.size() - 1) * i / (count - 1)];
    entries += fill("legend_entry", {{"color", line.color}, {"label", line.label}});
  }
  return fill("legend", {{"entries", entries}});
}

}  // namespace

std::string color_of(size_t index) {
  constexpr std::array kColors{"#0072b2", "#e69f00", "#009e73", "#cc79a7",
                               "#d55e00", "#56b4e9", "#888"};
  return kColors.at(index % kColors.size());
}

std::vector<XAxis> x_axes_of(const std::vector<RunSummary>& runs) {
  XAxis tokens{.id = "tokens", .unit = "tokens"};
  XAxis time{.id = "time"};
  double longest = 0;
  for (const RunSummary& run : runs) {
    tokens.by_run.push_back(only_finite(run.log.values_of("tokens_seen")));
    time.by_run.push_back(only_finite(training_seconds(run.log)));
    if (!time.by_run.back().empty()) longest = std::max(longest, time.by_run.back().back().value);
  }
  const double unit = longest > 7200 ? 3600 : (longest > 300 ? 60 : 1);
  time.unit = concat(unit == 1 ? "seconds" : (unit == 60 ? "minutes" : "hours"), " of training");
  for (Series& series : time.by_run) {
    for (Point& point : series) point.value /= unit;
  }
  std::vector<XAxis> axes{{.id = "step", .unit = "steps"}};
  for (const XAxis& axis : {tokens, time}) {
    if (std::ranges::none_of(axis.by_run, &Series::empty)) axes.push_back(axis);
  }
  return axes;
}

Html draw(const Chart& chart, const std::vector<XAxis>& axes) {
  const std::vector<Stroke> strokes = strokes_of(chart);
  if (strokes.empty()) return fill("empty_chart", {{"title", chart.title}});
  Html plots;
  for (const XAxis& along : axes) plots += draw_along(chart, strokes, along);
  return fill("chart", {{"title", chart.title},
                        {"plots", plots},
                        {"legend", chart.has_legend ? legend_of(chart.lines) : Html()}});
}

}  // namespace meshtrain::report
