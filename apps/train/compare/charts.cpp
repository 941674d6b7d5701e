#include "apps/train/compare/charts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>
#include <limits>
#include <span>

namespace meshtrain::app {
namespace {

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

struct Axis {
  void include(double value) {
    low = std::min(low, value);
    high = std::max(high, value);
  }
  /// Round values within the range, at least `finest` apart.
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

/// As in "2,500", "1.5M" and "3e-05".
std::string tick_label(double value) {
  for (const auto& [size, suffix] : {std::pair(1e12, "T"), {1e9, "B"}, {1e6, "M"}}) {
    if (std::abs(value) >= size) return concat(value / size, suffix);
  }
  return std::abs(value) >= 1000 && value == std::round(value) ? with_commas(std::llround(value))
                                                               : concat(value);
}

/// At a step that logged no such value, it is that of the one before.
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

std::string draw_grid(const Chart& chart, const XAxis& along, const Axis& x, const Axis& y) {
  std::ostringstream svg;
  const auto line = [&](double value, const char* style) {
    const std::string at = y.place(value, kBottom, kTop);
    svg << "<line class='" << style << "' x1='" << kLeft << "' x2='" << kRight << "' y1='" << at
        << "' y2='" << at << "'/>";
  };
  for (const double tick : y.ticks(chart.limit ? 1 : 1e-4 * std::max(1e-30, std::abs(y.high)))) {
    line(tick, "grid");
    svg << "<text x='" << kLeft - 6 << "' y='" << y.place(tick, kBottom, kTop)
        << "' dy='5' text-anchor='end'>" << (chart.limit ? "1e" : "") << tick_label(tick)
        << "</text>";
  }
  for (const double tick : x.ticks(along.id == "time" ? 1e-3 : 1)) {
    svg << "<text x='" << x.place(tick, kLeft, kRight) << "' y='" << kBottom + 20
        << "' text-anchor='middle'>" << tick_label(tick) << "</text>";
  }
  svg << "<text x='" << kRight << "' y='" << kBottom + 38 << "' text-anchor='end'>" << along.unit
      << "</text>";
  if (chart.limit) line(*chart.limit, "limit");
  for (const auto& [step, kind, label] : chart.markers) {
    const double value = x_of(along, 0, step);
    if (value < x.low || value > x.high) continue;
    const std::string at = x.place(value, kLeft, kRight);
    svg << "<line class='" << kind << "' x1='" << at << "' x2='" << at << "' y1='" << kTop
        << "' y2='" << kBottom << "'><title>" << escaped(label) << "</title></line>";
  }
  return svg.str();
}

std::string draw_along(const Chart& chart, const std::vector<Stroke>& strokes, const XAxis& along) {
  Axis x;
  Axis y;
  for (const Stroke& stroke : strokes) {
    for (const auto& [step, value] : stroke.points) {
      x.include(x_of(along, stroke.line->run, step));
      y.include(value);
    }
  }
  if (chart.from_zero || chart.limit) y.include(chart.limit.value_or(0));
  y.include(y.high + ((y.high - y.low) / 20));
  std::ostringstream svg;
  svg << "<svg class='" << along.id << "' viewBox='0 0 580 256' role='img' aria-label='"
      << escaped(chart.title) << " by " << along.id << "'>" << draw_grid(chart, along, x, y);
  for (const auto& [line, smoothing, points] : strokes) {
    svg << "<path class='" << smoothing << (points.size() == 1 ? " dot" : "") << "' stroke='"
        << line->color << "' stroke-dasharray='"
        << (line->is_dashed ? concat("7 ", 8 * line->run) : "none") << "' d='";
    const char* move = "M";
    for (const auto& [step, value] : points) {
      svg << std::exchange(move, "L") << x.place(x_of(along, line->run, step), kLeft, kRight) << " "
          << y.place(value, kBottom, kTop);
    }
    svg << (points.size() == 1 ? "h0" : "") << "'><title>" << escaped(line->label)
        << "</title></path>";
  }
  return svg.str() + "</svg>";
}

/// Of many lines, it names some that are evenly spaced.
std::string legend_of(const std::vector<Line>& lines) {
  constexpr size_t kMostNamed = 8;
  const size_t count = std::min(kMostNamed, lines.size());
  std::string html = "<p class='legend'>";
  for (size_t i = 0; i < count; ++i) {
    const Line& line = lines[count == 1 ? 0 : (lines.size() - 1) * i / (count - 1)];
    html += concat("<span><i style='color:", line.color, "'>&#9632;</i>&nbsp;", escaped(line.label),
                   "</span> ");
  }
  return html + "</p>";
}

/// The seconds of training up to each step. Unlike timestamps, they leave out the time between
/// runs.
Series training_seconds(Series step_seconds) {
  double total = 0;
  int64_t before = step_seconds.empty() ? 0 : step_seconds.front().step - 1;
  for (Point& point : step_seconds) {
    total += point.value * static_cast<double>(point.step - before);
    before = point.step;
    point.value = total;
  }
  return step_seconds;
}

}  // namespace

std::string escaped(const std::string& text) {
  std::string result;
  for (const char letter : text) {
    const bool special = std::string_view("<>&\"'").find(letter) != std::string_view::npos;
    result += special ? concat("&#", int{letter}, ";") : std::string(1, letter);
  }
  return result;
}

std::string color_of(size_t index) {
  constexpr std::array kColors{"#0072b2", "#e69f00", "#009e73", "#cc79a7",
                               "#d55e00", "#56b4e9", "#888"};
  return kColors.at(index % kColors.size());
}

std::vector<XAxis> x_axes_of(const std::vector<const RunLog*>& runs) {
  XAxis tokens{.id = "tokens", .unit = "tokens"};
  XAxis time{.id = "time"};
  double longest = 0;
  for (const RunLog* run : runs) {
    tokens.by_run.push_back(only_finite(run->values_of("tokens_seen")));
    time.by_run.push_back(training_seconds(only_finite(run->values_of("step_seconds"))));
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

std::string draw(const Chart& chart, const std::vector<XAxis>& axes) {
  const std::vector<Stroke> strokes = strokes_of(chart);
  std::string html = concat("<section><h3>", escaped(chart.title), "</h3>");
  if (strokes.empty()) return html + "<p>No finite value is logged.</p></section>\n";
  for (const XAxis& along : axes) html += draw_along(chart, strokes, along);
  return concat(html, chart.has_legend ? legend_of(chart.lines) : "", "</section>\n");
}

}  // namespace meshtrain::app
