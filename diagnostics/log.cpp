#include "diagnostics/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>

#include <cstdlib>

namespace meshtrain {

struct Log::Sinks {
  spdlog::logger progress;
  spdlog::logger warnings;
  bool colored;
};

Log Log::console(bool allow_color) {
  const auto mode = allow_color && std::getenv("NO_COLOR") == nullptr
                        ? spdlog::color_mode::automatic
                        : spdlog::color_mode::never;
  const auto out = std::make_shared<spdlog::sinks::stdout_color_sink_mt>(mode);
  const auto err = std::make_shared<spdlog::sinks::stderr_color_sink_mt>(mode);
  out->set_pattern("%v");
  err->set_pattern("%^warning:%$ %v");
  Log log;
  log.sinks_ = std::make_shared<Sinks>(Sinks{.progress = spdlog::logger("progress", out),
                                             .warnings = spdlog::logger("warnings", err),
                                             .colored = out->should_color()});
  return log;
}

std::string Log::highlighted(const std::string& text) const {
  return sinks_ && sinks_->colored ? "\033[32m" + text + "\033[0m" : text;
}

void Log::write_info(const std::string& line) const {
  sinks_->progress.log(spdlog::level::info, spdlog::string_view_t(line));
}

void Log::write_warning(const std::string& line) const {
  sinks_->warnings.log(spdlog::level::warn, spdlog::string_view_t(line));
}

}  // namespace meshtrain
