#pragma once

#include <string>
#include <string_view>
#include <vector>

// No slower path is taken silently. Like the choice of kernels, the record is the process's.
namespace meshtrain::kernels {

/// `text` says what is slower, why, and what would avoid it. It is cheap to repeat.
void note_fallback(std::string_view text);
/// Each that was noted since the last call, once.
std::vector<std::string> take_fallbacks();

}  // namespace meshtrain::kernels
