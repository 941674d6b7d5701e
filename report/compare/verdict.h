#pragma once

#include <string>

#include "report/compare/comparison.h"

namespace meshtrain::report {

/// Says in a few sentences which runs failed, whether the others agree, and which is the fastest.
std::string verdict_on(const Comparison& comparison);

}  // namespace meshtrain::report
