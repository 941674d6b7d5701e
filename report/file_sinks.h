#pragma once

#include <memory>

#include "io/file.h"
#include "report/sink.h"

namespace meshtrain::report {

/// The sink keeps what an earlier run wrote up to `last_step`, and drops the rest.
std::unique_ptr<Sink> json_lines_sink(const io::Path& file, int64_t last_step);

/// Replaces the file `to` with the complete lines of `from` up to a step. The two may be one file.
void copy_lines_up_to(int64_t last_step, const io::Path& from, const io::Path& to);
/// Whether a JSON Lines file has metrics of a later step.
bool has_lines_after(const io::Path& file, int64_t step);
/// Returns the last step among the lines that were written at or after a time, or 0.
int64_t last_step_since(const io::Path& file, double timestamp);

}  // namespace meshtrain::report
