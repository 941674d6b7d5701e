#pragma once

#include <string>
#include <vector>

#include "apps/train/compare/comparison.h"

namespace meshtrain::app {

/// The first row is the heading, whose cells may have two lines.
using Table = std::vector<std::vector<std::string>>;

Table run_table(const Comparison& comparison);
/// Only a heading if no key differs.
Table key_table(const Comparison& comparison);
/// Likewise, if nothing has happened. It stops after 30 events.
Table event_table(const RunLog& log);

std::string as_text(const Comparison& comparison);
std::string as_json(const Comparison& comparison);

}  // namespace meshtrain::app
