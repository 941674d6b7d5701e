#pragma once

#include <string>

#include "apps/train/commands.h"
#include "report/compare/comparison.h"

// What `compare` reads of a run and what it writes, for stored runs and for a race alike.
namespace meshtrain::app {

report::RunLog read_run_and_config(const io::Path& path, const Log& log);

/// Refuses an `--html` that may not be replaced.
void check_page_is_free(const CompareOptions& options);

/// Prints the comparison, writes its page, and returns the exit status. `measured` is empty, or the
/// JSON that calibrates `plan`.
int publish_comparison(const CompareOptions& options, const report::Comparison& comparison,
                       const std::string& measured = "");

}  // namespace meshtrain::app
