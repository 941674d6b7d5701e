#pragma once

#include <string>

#include "report/compare/comparison.h"
#include "report/table.h"

namespace meshtrain::report {

// The first row of each table is its heading, whose cells may have two lines.

TextTable run_table(const Comparison& comparison);
/// Lists the runs that failed, each with its cause. It may have only a heading.
TextTable failure_table(const Comparison& comparison);
/// Returns a sentence with the flags that give the fastest run, or nothing if they are unknown.
std::string flags_of_fastest(const Comparison& comparison);
/// Lists the events of a single run, or else the keys that differ. It may have only a heading.
TextTable detail_table(const Comparison& comparison);
/// Lists what changed from launch to launch within each run. It may have only a heading.
TextTable change_table(const Comparison& comparison);

std::string as_text(const Comparison& comparison);
/// `measured` is empty, or the JSON object that calibrates `plan`.
std::string as_json(const Comparison& comparison, const std::string& measured = "");

}  // namespace meshtrain::report
