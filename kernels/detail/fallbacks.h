#pragma once

#include <string>
#include <string_view>
#include <vector>

// A process-wide record of fallbacks to slower kernels, so that none goes unreported.
namespace meshtrain::kernels {

/// `text` says what is slower, why, and what would avoid it. It is cheap to repeat.
void note_fallback(std::string_view text);
/// Returns the distinct fallbacks noted since the last call, and clears the record.
std::vector<std::string> take_fallbacks();

}  // namespace meshtrain::kernels
