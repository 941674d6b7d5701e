#include "diagnostics/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>

#include <cstdlib>
#include <fstream>
#include <mutex>
#include <utility>

#include "diagnostics/stamp.h"

namespace meshtrain {
namespace {

constexpr std::string_view kHighlight = "\033[32m";
constexpr std::string_view kPlain = "\033[0m";

/// Escapes all but the codes that `highlighted` puts around a text.
std::string printable_with_highlights(std::string_view line) {
  const size_t begin = line.find(kHighlight);
  const size_t end = line.find(kPlain, begin);
  if (end == std::string_view::npos) return printable(line);
  const size_t inside = begin + kHighlight.size();
  return concat(printable(line.substr(0, begin)), kHighlight,
                printable(line.substr(inside, end - inside)), kPlain,
                printable(line.substr(end + kPlain.size())));
}

/// The copy of the lines in a file, each with its time and host. They wait in memory until there is
/// a file.
class Transcript {
 public:
  void add(const std::string& line) {
    constexpr size_t kMostWaitingBytes = size_t{1} << 20;
    const std::scoped_lock lock(mutex_);
    if (file_.is_open()) {
      file_.clear();  // a disk that was full may have room again
      file_ << stamped_line(line) << std::flush;
    } else if (waiting_.size() < kMostWaitingBytes) {
      waiting_ += stamped_line(line);
    }
  }

  void open(const std::filesystem::path& path) {
    const std::scoped_lock lock(mutex_);
    file_ = std::ofstream(path, std::ios::app);
    file_ << std::exchange(waiting_, "") << std::flush;
  }

 private:
  std::mutex mutex_;
  std::string waiting_;
  std::ofstream file_;
};

}  // namespace

struct Log::Sinks {
  std::shared_ptr<spdlog::sinks::stdout_color_sink_mt> out =
      std::make_shared<spdlog::sinks::stdout_color_sink_mt>();
  std::shared_ptr<spdlog::sinks::stderr_color_sink_mt> err =
      std::make_shared<spdlog::sinks::stderr_color_sink_mt>();
  spdlog::logger progress{"progress", out};
  spdlog::logger warnings{"warnings", err};
  bool colored = false;
  Transcript transcript;
};

Log Log::console(bool allow_color) {
  Log log;
  log.sinks_ = std::make_shared<Sinks>();
  log.sinks_->out->set_pattern("%v");
  log.sinks_->err->set_pattern("%^warning:%$ %v");
  log.allow_color(allow_color);
  return log;
}

void Log::allow_color(bool allowed) const {
  if (!sinks_) return;
  const auto mode = allowed && std::getenv("NO_COLOR") == nullptr ? spdlog::color_mode::automatic
                                                                  : spdlog::color_mode::never;
  sinks_->out->set_color_mode(mode);
  sinks_->err->set_color_mode(mode);
  sinks_->colored = sinks_->out->should_color();
}

void Log::copy_to(const std::filesystem::path& file) const {
  if (sinks_) sinks_->transcript.open(file);
}

std::string Log::highlighted(const std::string& text) const {
  return sinks_ && sinks_->colored ? concat(kHighlight, text, kPlain) : text;
}

void Log::write_info(const std::string& line) const {
  const std::string safe = sinks_->colored ? printable_with_highlights(line) : printable(line);
  sinks_->progress.log(spdlog::level::info, spdlog::string_view_t(safe));
  sinks_->transcript.add(replaced(replaced(safe, kHighlight, ""), kPlain, ""));
}

void Log::write_warning(const std::string& line) const {
  sinks_->warnings.log(spdlog::level::warn, spdlog::string_view_t(printable(line)));
  sinks_->transcript.add("warning: " + printable(line));
}

}  // namespace meshtrain
