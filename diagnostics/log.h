#pragma once

#include <memory>
#include <string>

#include "diagnostics/text.h"

namespace meshtrain {

/// Progress goes to standard output, warnings to standard error. A default Log is silent, which is
/// what every rank but the first holds. Safe to use from several threads.
class Log {
 public:
  Log() = default;
  /// Colour is used only where it is allowed and the stream is a terminal.
  static Log console(bool allow_color);

  template <class... Parts>
  void info(const Parts&... parts) const {
    if (sinks_) write_info(concat(parts...));
  }
  template <class... Parts>
  void warn(const Parts&... parts) const {
    if (sinks_) write_warning(concat(parts...));
  }
  /// `text`, made to stand out if `info` shows colour.
  [[nodiscard]] std::string highlighted(const std::string& text) const;

 private:
  struct Sinks;
  void write_info(const std::string& line) const;
  void write_warning(const std::string& line) const;

  std::shared_ptr<Sinks> sinks_;
};

}  // namespace meshtrain
