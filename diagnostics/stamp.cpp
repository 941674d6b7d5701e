#include "diagnostics/stamp.h"

#include <unistd.h>

#include <array>
#include <chrono>
#include <cmath>
#include <ctime>
#include <iomanip>

#include "diagnostics/text.h"

namespace meshtrain {

std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string utc_time(double seconds) {
  const int64_t milliseconds = std::llround(1000 * seconds);
  const std::time_t whole = milliseconds / 1000;
  std::tm parts{};
  ::gmtime_r(&whole, &parts);
  return concat(std::put_time(&parts, "%FT%T."), std::setfill('0'), std::setw(3),
                milliseconds % 1000, "Z");
}

std::string stamped_line(std::string_view text) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  return concat(utc_time(now.count()), " ", printable(host_name()), " ", text, "\n");
}

}  // namespace meshtrain
