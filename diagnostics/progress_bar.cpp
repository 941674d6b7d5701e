#include "diagnostics/progress_bar.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "diagnostics/text.h"

namespace meshtrain {
namespace {

constexpr double kTerminalSeconds = 0.1;
constexpr double kFileSeconds = 30;
constexpr size_t kWidth = 20;
constexpr const char* kEraseLine = "\r\033[K";

}  // namespace

ProgressBar::ProgressBar(std::string title, int64_t total_bytes)
    : title_(std::move(title)),
      total_bytes_(std::max<int64_t>(1, total_bytes)),
      total_(byte_size(total_bytes_)),
      on_terminal_(::isatty(STDERR_FILENO) != 0),
      next_drawing_(on_terminal_ ? 0 : kFileSeconds) {}

ProgressBar::ProgressBar(std::string title, int64_t total, std::string_view noun)
    : ProgressBar(std::move(title), total) {
  total_ = counted(total, noun);
}

ProgressBar::~ProgressBar() {
  if (on_terminal_) std::cerr << kEraseLine;
}

void ProgressBar::show(int64_t done_bytes) {
  const double seconds = running_.seconds();
  if (seconds < next_drawing_) return;
  next_drawing_ = seconds + (on_terminal_ ? kTerminalSeconds : kFileSeconds);
  const double share =
      std::min(1.0, static_cast<double>(done_bytes) / static_cast<double>(total_bytes_));
  std::string bar(static_cast<size_t>(share * kWidth), '#');
  bar.resize(kWidth, '.');
  const std::string line = concat(
      title_, " [", bar, "] ", fixed(100 * share, 0), "% of ", total_,
      share > 0 && seconds > 1 ? ", " + duration((seconds / share) - seconds) + " left" : "");
  std::cerr << (on_terminal_ ? kEraseLine + line : line + "\n");
}

}  // namespace meshtrain
