#pragma once

#include <optional>
#include <string>
#include <vector>

#include "apps/train/compare/run_log.h"

// Line charts as SVG. Each is drawn for every x-axis and smoothing, and the page's style shows one.
namespace meshtrain::app {

std::string escaped(const std::string& text);
/// Okabe and Ito's colours, which colour-blind readers can tell apart.
std::string color_of(size_t index);

/// What the steps of each run stand for on the x-axis.
struct XAxis {
  std::string id;  ///< the class of its SVG
  std::string unit;
  std::vector<Series> by_run;  ///< empty for the steps themselves
};

/// Steps, and also tokens and time if all runs have logged them.
std::vector<XAxis> x_axes_of(const std::vector<const RunLog*>& runs);

/// One series of one run.
struct Line {
  size_t run;
  std::string label;
  std::string color;
  Series points;
  bool is_dashed = false;  ///< so that a line below shows where the two agree
};

/// A vertical line at a step of the first run.
struct Marker {
  int64_t step;
  std::string kind;  ///< its class
  std::string label;
};

/// A chart and its heading.
struct Chart {
  std::string title;
  std::vector<Line> lines;
  bool from_zero = false;
  bool is_noisy = false;  ///< so it may be smoothed
  bool has_legend = false;
  size_t bins = 400;  ///< of which each keeps its lowest and highest point
  /// Drawn as a line. If set, the limit and all values are base-10 logarithms.
  std::optional<double> limit;
  std::vector<Marker> markers;
};

std::string draw(const Chart& chart, const std::vector<XAxis>& axes);

}  // namespace meshtrain::app
