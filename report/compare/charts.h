#pragma once

#include <optional>
#include <string>
#include <vector>

#include "report/compare/comparison.h"
#include "report/compare/html.h"

// Line charts as SVG. Each is drawn for every x-axis and smoothing, and the page's style shows one.
namespace meshtrain::report {

/// Returns one of Okabe and Ito's colours, which colour-blind readers can tell apart.
std::string color_of(size_t index);

/// What the steps of each run stand for on the x-axis.
struct XAxis {
  std::string id;  ///< the class of its SVG
  std::string unit;
  std::vector<Series> by_run;  ///< empty for the steps themselves
};

/// Returns the axis of steps, and also those of tokens and time if all runs have logged them.
std::vector<XAxis> x_axes_of(const std::vector<RunSummary>& runs);

/// One series of one run.
struct Line {
  size_t run;
  std::string label;
  std::string color;
  Series points;
  bool is_dashed = false;  ///< Dashes let a line below show where the two agree.
};

/// A chart and its heading.
struct Chart {
  std::string title;
  std::vector<Line> lines;
  bool from_zero = false;
  bool is_noisy = false;  ///< A noisy chart is drawn smoothed too.
  bool has_legend = false;
  size_t bins = 400;  ///< A long series keeps the lowest and highest point of each bin.
  /// The limit is drawn as a line. If it is set, it and all values are base-10 logarithms.
  std::optional<double> limit;
  std::vector<Event> events;  ///< Each is a vertical line at its step.
};

Html draw(const Chart& chart, const std::vector<XAxis>& axes);

}  // namespace meshtrain::report
