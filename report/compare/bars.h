#pragma once

#include "report/compare/comparison.h"
#include "report/compare/html.h"

namespace meshtrain::report {

/// Draws a step's time and the peak memory by kind, as a stacked bar for each run and each of its
/// pipeline stages. It returns nothing if no run has logged them.
Html draw_breakdowns(const Comparison& comparison);

}  // namespace meshtrain::report
